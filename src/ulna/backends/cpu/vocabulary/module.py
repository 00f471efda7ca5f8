"""Functions gathered into a module, and the module compiled to an object file."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import llvmlite.binding as llvm

from ulna.backends.cpu.isa.base import Isa
from ulna.backends.cpu.vocabulary.function import Address, Function
from ulna.backends.cpu.vocabulary.vector import Vector


class Module:
    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self._names: dict[str, str] = {}
        self._definitions: list[str] = []
        self._declarations: dict[str, str] = {}
        self.helpers: dict[object, Address] = {}

    def add(
        self,
        name: str,
        function: Function,
        result: Vector | None = None,
        exported: bool = False,
        runs_once: bool = False,
    ) -> Address:
        """Define `function`, unless an equal one is here. Code that `runs_once` is not tuned."""
        body = function.finish(result)
        if body not in self._names:
            name = self._names[body] = name if exported else f"{name}.{len(self._names)}"
            linkage = "hidden" if exported else "internal"
            defined = body.replace(") #0 {", ") #1 {", 1) if runs_once else body
            self._definitions.append(f"define {linkage} {function.return_type} @{name}{defined}")
            self._declarations.update(function.declarations)
        return Address(f"@{self._names[body]}", 0)

    def __str__(self) -> str:
        common = f'nounwind noinline "min-legal-vector-width"="{8 * self.isa.vector_bytes}"'
        attributes = [f"attributes #0 = {{ {common} }}", f"attributes #1 = {{ {common} optnone }}"]
        return "\n".join([*self._declarations.values(), *self._definitions, *attributes, ""])

    def _parsed(self) -> Any:
        module = llvm.parse_assembly(str(self), llvm.create_context())
        module.triple = self.isa.architecture.triple
        # Code generation aborts the process on what the verifier would have raised.
        module.verify()
        return module

    def object_file(self) -> bytes:
        code: bytes = _machine(self.isa).emit_object(self._parsed())
        return code

    def assembly(self) -> str:
        text: str = _machine(self.isa).emit_assembly(self._parsed())
        return text


def once_per_module(make: Callable[[Module], Address]) -> Callable[[Module], Address]:
    @wraps(make)
    def helper(module: Module) -> Address:
        if make not in module.helpers:
            module.helpers[make] = make(module)
        return module.helpers[make]

    return helper


@cache
def _machine(isa: Isa) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(isa.architecture.triple).create_target_machine(
        cpu=isa.llvm_cpu, features=isa.llvm_features, opt=2, reloc="pic", codemodel="small"
    )
