"""A module of functions, and its compilation to object files.

LLVM compiles batches of finished functions in a background thread while Python generates more.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from ulna.backends.cpu.irbuilder.function import Function
from ulna.backends.cpu.irbuilder.instructions import Address
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.irbuilder.vector import Vector

# Batch sizes in characters of IR. A smaller batch would cost more to submit than it saves, and a
# larger one would only raise LLVM's peak memory.
_LEAST_BATCH, _LARGEST_BATCH = 60_000, 600_000
# LLVM's optimizing register allocator takes time quadratic in a function's length. Only a main
# function that launches thousands of kernels is this long, and optimizing it gains nothing.
_LONGEST_OPTIMIZED = 1_000_000

# A process forked while LLVM is running would inherit LLVM's locks held, and deadlock.
_in_llvm = threading.RLock()
os.register_at_fork(
    before=_in_llvm.acquire, after_in_parent=_in_llvm.release, after_in_child=_in_llvm.release
)


class _Definition(NamedTuple):
    name: str
    text: str
    declaration: str
    externals: dict[str, str]


class Module:
    """A `standalone` module is for the system's linker: one object, with only exports visible."""

    def __init__(self, isa: Isa, standalone: bool = False) -> None:
        self.isa, self.standalone = isa, standalone
        self.helpers: dict[object, Address] = {}
        self._names: dict[str, str] = {}
        self._definitions: list[_Definition] = []
        self._compiler: futures.Executor | None = None
        self._objects: list[futures.Future[bytes]] = []
        self._submitted = self._waiting = 0

    def add(
        self,
        name: str,
        function: Function,
        result: Vector | None = None,
        exported: bool = False,
        runs_once: bool = False,
    ) -> Address:
        """Define `function`, or reuse an identical one. Code that `runs_once` is not optimized."""
        parameters, body = function.finish(result)
        if (key := parameters + body) not in self._names:
            name = self._names[key] = name if exported else f"{name}.{len(self._names)}"
            linkage = ("dso_local" if exported else "internal") if self.standalone else "hidden"
            head = f"{linkage} {function.return_type} @{name}({parameters})"
            text = f"define {head} #{int(runs_once)} {{\n{body}\n}}\n"
            is_huge = len(text) > _LONGEST_OPTIMIZED and not self.standalone
            if is_huge:
                self._submit_batch()
            self._definitions.append(
                _Definition(name, text, f"declare {head}", function.declarations)
            )
            self._waiting += len(text)
            is_idle = not self._objects or self._objects[-1].done()
            is_due = self._waiting >= (_LEAST_BATCH if is_idle else _LARGEST_BATCH)
            if is_huge or (is_due and not self.standalone):
                self._submit_batch(optimize=not is_huge)
        return Address(f"@{self._names[key]}", 0)

    def add_constant(self, start: bytes, size: int) -> Address:
        """`size` bytes of read-only memory, zeros after `start`, in a standalone module."""
        name, spelled = f"constant.{len(self._definitions)}", "".join(f"\\{n:02X}" for n in start)
        head, rest = f"[{len(start)} x i8]", f"[{max(size - len(start), 0)} x i8]"
        value = f'<{{{head}, {rest}}}> <{{{head} c"{spelled}", {rest} zeroinitializer}}>'
        text = f"@{name} = internal constant {value}, align 64"
        self._definitions.append(_Definition(name, text, "", {}))
        return Address(f"@{name}", 0)

    def _submit_batch(self, optimize: bool = True) -> None:
        batch = self._next_batch()
        try:
            self._compiler = self._compiler or futures.ThreadPoolExecutor(1, "ulna-compiler")
            piece = self._compiler.submit(_compile, batch, self.isa, optimize)
        except RuntimeError:
            # Python refuses to use a thread pool once the main thread has exited.
            piece = futures.Future()
            piece.set_result(_compile(batch, self.isa, optimize))
        self._objects.append(piece)

    def _next_batch(self) -> str:
        first, self._submitted, self._waiting = self._submitted, len(self._definitions), 0
        return self.text(self._definitions[first:], self._definitions[:first])

    def text(self, definitions: Sequence[_Definition], elsewhere: Sequence[_Definition]) -> str:
        externals = {line: None for each in definitions for line in each.externals.values()}
        common = f'nounwind noinline "min-legal-vector-width"="{8 * self.isa.vector_bytes}"'
        return "\n".join(
            [
                f'target triple = "{self.isa.architecture.triple}"',
                *externals,
                *(each.declaration for each in elsewhere),
                *(each.text for each in definitions),
                f"attributes #0 = {{ {common} }}\nattributes #1 = {{ {common} optnone }}\n",
            ]
        )

    def __str__(self) -> str:
        return self.text(self._definitions, ())

    def object_files(self) -> list[bytes]:
        """The compiled module, as object files to be linked. Nothing can be added after this."""
        last = _compile(self._next_batch(), self.isa)
        if self._compiler:
            self._compiler.shutdown()
        return [*(piece.result() for piece in self._objects), last]

    def assembly(self) -> str:
        with _parsed(str(self)) as module:
            text: str = _machine(self.isa).emit_assembly(module)
        return text


def once_per_module(make: Callable[[Module], Address]) -> Callable[[Module], Address]:
    @wraps(make)
    def helper(module: Module) -> Address:
        if make not in module.helpers:
            module.helpers[make] = make(module)
        return module.helpers[make]

    return helper


@contextmanager
def _parsed(text: str) -> Iterator[Any]:
    with _in_llvm, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        # Invalid IR would abort the process during code generation. The verifier raises instead.
        module.verify()
        yield module


def _compile(text: str, isa: Isa, optimize: bool = True) -> bytes:
    with _parsed(text) as module:
        code: bytes = _machine(isa, optimize).emit_object(module)
    return code


@cache
def _machine(isa: Isa, optimize: bool = True) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(isa.architecture.triple).create_target_machine(
        cpu=isa.llvm_cpu,
        features=isa.llvm_features,
        opt=2 if optimize else 0,
        reloc="pic",
        codemodel="small",
    )
