"""The cpu backend: it compiles a whole graph to one function of vector code for the host CPU.

`prepare` lowers the operators, `schedule` orders and chains them, `kernels` generate code with the
IR builder in `vocabulary` for an instruction set in `isa`, `program` assembles the function, and
`native` links and runs it. LLVM and the operators are imported only when there is something to
compile.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ulna.backends.cpu.isa import host, instruction_set
from ulna.backends.interface import Backend, Workload
from ulna.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from ulna.backends.cpu.machine import Machine
    from ulna.ir.graph import Graph
    from ulna.ir.nodes import Node
    from ulna.options import Options


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._why_unusable = host.why_unusable()
        # Ahead of time, any instruction set of this CPU's architecture may be the target.
        is_arm = host.architecture() == "aarch64"
        if options.ahead_of_time and options.isa and options.isa.startswith("neon") == is_arm:
            self.isa = options.isa
        else:
            self.isa = "generic" if self._why_unusable else self.choose_isa(options.isa)
        self.in_bfloat16 = options.precision == "bfloat16" and host.has_bfloat16(self.isa)

    @staticmethod
    def choose_isa(name: str | None) -> str:
        available = host.instruction_sets()
        if name is not None and name not in available:
            problem = "this CPU lacks" if name in host.REQUIREMENTS else "there is no"
            raise InputError(
                f"{problem} instruction set {name!r}; this CPU has {', '.join(available)}"
            )
        return name or available[0]

    @property
    def fingerprint(self) -> str:
        if self._why_unusable:
            # A key of its own keeps cached machine code from being loaded.
            return self._why_unusable
        return f"{host.architecture()} {self.isa} {self.in_bfloat16}"

    @property
    def tuning(self) -> str:
        return f"{host.caches()} {host.has_spare_adders(self.isa)}"

    @property
    def machine(self) -> Machine:
        from ulna.backends.cpu.machine import Machine

        isa = instruction_set(self.isa, host.architecture(), self.in_bfloat16)
        return Machine(isa, self.options.threads, host.caches(), host.has_spare_adders(self.isa))

    def declines(self, node: Node) -> str | None:
        from ulna.backends.cpu.support import declines

        return self._why_unusable or declines(node)

    def compile(self, graph: Graph) -> Workload:
        # A graph that only passes its inputs through has no node to decline.
        if self._why_unusable:
            raise UnsupportedError(self._why_unusable)
        from ulna.backends.cpu.compiler import compile_graph

        return compile_graph(graph, self.machine, self.options.dump_dir)
