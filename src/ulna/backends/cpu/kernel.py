"""What every kernel has: its parameters, and a description for whoever launches it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, TypeAlias

from ulna.backends.codegen.buffers import BufferView
from ulna.backends.cpu.irbuilder.function import Address, Function
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.module import Module
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.backends.cpu.native.layout import Context, Status
from ulna.ir.dims import Dim, Expr, Symbol
from ulna.ir.nodes import Layer
from ulna.ir.types import INT32, INT64, UINT8, limits


class Special(Enum):
    CONTEXT = "the caller's context"


# A place is passed as its address, or as its offset if it is a ring in scratch memory.
Parameter: TypeAlias = "BufferView | Dim | Special"


class Kernel(Function):
    """`kernel(parameters, begin, end, scratch)` does a range of a job's units.

    All that it needs comes in the block of parameters, so layers of one shape share their code.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(module.isa, "piip")
        self.module = module
        self.block = Pointer(self, self.parameters[0], INT64)
        self.scratch = Pointer(self, self.parameters[3], UINT8)
        self.needs: list[Parameter] = []
        self._addresses: dict[BufferView | Special, Address] = {}

    def _slot(self, parameter: Parameter, kind: str) -> str:
        self.needs.append(parameter)
        return self.named(f"load {kind}, {self.block.at(len(self.needs) - 1)}", 0)

    def argument(self, parameter: Parameter) -> Vector:
        """A number that is passed, though it may be known, so that more launches share the code."""
        return Vector(self, self._slot(parameter, "i64"), INT64, 1, 0)

    def unbound(self, symbol: Symbol) -> Vector:
        return self.argument(symbol.expr)

    def _address(self, of: BufferView | Special) -> Address:
        if of not in self._addresses:
            if isinstance(of, BufferView) and of.buffer.ring:
                self._addresses[of] = self.scratch.at(self.index(self.argument(of)))
            else:
                self._addresses[of] = Address(self._slot(of, "ptr"), 0)
        return self._addresses[of]

    def reading(self, place: BufferView) -> Pointer:
        """For elements that this kernel does not write. Equal loads in one scope are made once."""
        return Pointer(self, self._address(place), place.buffer.type.dtype, unchanging=True)

    def writing(self, place: BufferView) -> Pointer:
        return Pointer(self, self._address(place), place.buffer.type.dtype)

    def fail_on_index(self, outside: Vector, index: Vector, extent: Dim, node: int) -> None:
        """End the run if any lane is `outside`. `node` counts the task's `indexing_nodes`."""
        failed = outside.any()
        with self.when(failed):
            culprit, *others = index.split(1)
            for other, is_bad in zip(others, outside.split(1)[1:], strict=True):
                culprit = other.where(is_bad, culprit)
            least, greatest = limits(INT32)
            high = culprit.at_least(least).at_most(greatest) << 32
            low = self.integer(extent + Status.BAD_INDEX).at_most(greatest)
            context = Pointer(self, self._address(Special.CONTEXT), INT64)
            context.put(Context.STATUS, high | low)
            context.put(Context.FAILED_NODE, self.constant(node))
        self.leave_if(failed)


@dataclass(frozen=True)
class Job:
    """Work for one launch. Its `units` are independent, and take about `cycles` in all.

    A part that begins anywhere but at the start repeats the work of `overlap` units.
    """

    name: str
    layers: tuple[Layer, ...]
    units: Dim
    cycles: Dim
    generate: Callable[[Kernel, Dim, Dim], None]
    multiply_adds: Dim = 0
    numbers: str = "float32"
    overlap: float = 0

    def build(self, module: Module) -> Launch:
        k = Kernel(module)
        if self.units == 1:
            self.generate(k, 0, 1)
        else:
            begin, end = k.parameters[1:3]
            self.generate(k, k.index(begin, self.units), k.index(end, self.units + 1))
        return Launch(self, module.add(self.name.split()[0].lower(), k), k.needs)


class Launch(NamedTuple):
    job: Job
    kernel: Address
    needs: list[Parameter]


def units(k: Function, begin: Dim, end: Dim, count: Dim) -> Iterator[Dim]:
    """The units of a launch, of which there is at least one."""
    return k.between(begin, end, count, some=True) if isinstance(end, Expr) else k.loop(end)
