"""Loads and stores. None touches memory beyond the first and last element that it is asked for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ulna.backends.cpu.vocabulary.function import Address, Function
from ulna.backends.cpu.vocabulary.lanes import Lane, analyse, runs
from ulna.backends.cpu.vocabulary.vector import Vector, join, vector_type
from ulna.ir.dims import Dim, Expr, symbols_of
from ulna.ir.types import BOOL, INT64, UINT8, DType

# Elements this close together are loaded as one stretch and then picked out.
BRIDGED_GAP = 3


@dataclass(frozen=True)
class Pointer:
    """Memory that holds `dtype`. Loads from `unchanging` memory are shared within a scope."""

    k: Function
    address: Address
    dtype: DType
    unchanging: bool = False

    def as_type(self, dtype: DType) -> Pointer:
        return Pointer(self.k, self.address, dtype, self.unchanging)

    def __add__(self, offset: Dim) -> Pointer:
        return Pointer(self.k, self.at(offset), self.dtype, self.unchanging)

    def at(self, offset: Dim) -> Address:
        """The address of an element, built up so that each loop adds only its own part."""
        address, k = self.address, self.k
        if isinstance(offset, Expr):
            made, key = (
                k.scopes[-1].made,
                (address.name, self.dtype.itemsize, *offset.terms.items()),
            )
            if key not in made:
                for term in k.terms(offset):
                    address = self._advanced(address, str(term), term.depth)
                made[key] = address
            address, offset = made[key], offset.constant
        return self._advanced(address, f"i64 {int(offset)}", 0) if offset else address

    def _advanced(self, address: Address, step: str, depth: int) -> Address:
        depth = max(address.depth, depth)
        text = f"getelementptr [{self.dtype.itemsize} x i8], ptr {address.name}, {step}"
        return Address(self.k.named(text, depth), depth)

    @property
    def _held(self) -> DType:
        return UINT8 if self.dtype == BOOL else self.dtype

    def _read(self, text: str, lanes: int) -> Vector:
        k = self.k
        if self.unchanging:
            return Vector(k, k.named(text, k.depth), self._held, lanes, k.depth)
        return k.result(text, self._held, lanes)

    def vector(self, offset: Dim, lanes: int = 1) -> Vector:
        """Consecutive elements."""
        text = f"load {vector_type(self._held, lanes)}, {self.at(offset)}, align 1"
        return self._read(text, lanes).to(self.dtype)

    def put(self, offset: Dim, value: Vector) -> None:
        """Store consecutive elements."""
        self.k.effect(f"store {value.to(self._held)}, {self.at(offset)}, align 1")

    def load(self, offset: Dim, mask: Vector | None = None) -> Vector:
        """The element at `offset` for each lane; zero, and no access, outside `mask`."""
        access = analyse(offset)
        if access.is_uniform:
            return self.vector(access.start)
        if access.pattern and access.is_contiguous and not mask:
            return self.vector(access.start, len(access.pattern))
        if access.pattern is None or mask:
            target, kind, lanes = self._target(offset, "load", "gather")
            zeros = self.k.constant(0, self._held, lanes)
            operands = [target, mask or self.k.constant(True, BOOL, lanes), zeros]
            text = self.k.call_text(kind.format(zeros.suffix), zeros.type, operands)
            return self._read(text, lanes).to(self.dtype)
        stretches = runs(access.pattern, BRIDGED_GAP)
        loaded = join([self.vector(access.start + run.start, len(run)) for run in stretches])
        places = {at: n for n, at in enumerate(at for run in stretches for at in run)}
        return loaded.pick(places[at] for at in access.pattern)

    def store(self, offset: Dim, value: Vector, mask: Vector | None = None) -> None:
        access = analyse(offset)
        if access.is_uniform:
            self.put(access.start, value)
        elif access.pattern is None or mask:
            target, kind, lanes = self._target(offset, "store", "scatter")
            value = value.to(self._held).spread(lanes)
            operands = [value, target, mask or self.k.constant(True, BOOL, lanes)]
            self.k.effect(self.k.call_text(kind.format(value.suffix), "void", operands))
        else:
            value = value.spread(len(access.pattern))
            lanes_at = {at: n for n, at in enumerate(access.pattern)}
            for run in runs(access.pattern, 0):
                self.put(access.start + run.start, value.pick(lanes_at[at] for at in run))

    def _target(self, offset: Dim, together: str, apart: str) -> tuple[object, str, int]:
        """The address operand of a masked access, the intrinsic's name, and the lane count."""
        k, access = self.k, analyse(offset)
        if access.pattern and access.is_contiguous:
            return self.at(access.start), f"llvm.masked.{together}.{{}}.p0", len(access.pattern)
        offsets = by_lane(k, offset)
        text = f"getelementptr [{self.dtype.itemsize} x i8], {self.address}, {offsets}"
        target = Vector(k, k.named(text, k.depth), INT64, offsets.lanes, k.depth)
        target.type = f"<{offsets.lanes} x ptr>"
        return target, f"llvm.masked.{apart}.{{}}.v{offsets.lanes}p0", offsets.lanes

    def address_at(self, offset: Dim) -> Address:
        """The address that is stored in an element."""
        k = self.k
        name = k.fresh()
        k.effect(f"{name} = load ptr, {self.at(offset)}")
        return Address(name, k.depth)

    def put_address(self, offset: Dim, address: Address) -> None:
        self.k.effect(f"store {address}, {self.at(offset)}")

    def prefetch(self, offset: Dim) -> None:
        """Ask for a cache line. The address need not be valid."""
        read, keep_near, data = (self.k.constant(n, np.dtype(np.int32)) for n in (0, 2, 1))
        self.k.call("llvm.prefetch.p0", self.at(offset), read, keep_near, data)

    # Words that threads share. Reads acquire and writes release.

    def observe(self, offset: Dim) -> Vector:
        return self.k.result(f"load atomic i64, {self.at(offset)} acquire, align 8", INT64)

    def publish(self, offset: Dim, value: Vector) -> None:
        self.k.effect(f"store atomic {value}, {self.at(offset)} release, align 8")

    def update(self, operation: str, offset: Dim, value: int) -> Vector:
        """Apply "add" or "xchg" to a word, and give what it was."""
        return self.k.result(f"atomicrmw {operation} {self.at(offset)}, i64 {value} acq_rel", INT64)

    def replace(self, offset: Dim, old: Vector, new: Vector) -> Vector:
        """Change a word from `old` to `new`, and say whether it was `old`."""
        pair = self.k.result(f"cmpxchg {self.at(offset)}, {old}, {new} acq_rel acquire", INT64)
        return self.k.result(f"extractvalue {{ i64, i1 }} {pair.name}, 1", BOOL)


def by_lane(k: Function, dim: Dim) -> Vector:
    """`dim` in int64, in each lane that its lane symbols have."""
    for symbol in symbols_of([dim]):
        if isinstance(symbol, Lane) and symbol.values:
            k.bind(symbol, Vector.listing(k, np.array(symbol.values, np.int64)))
    return k.integer(dim)


def stack_memory(k: Function, dtype: DType, count: int) -> Pointer:
    name = k.fresh()
    k.scopes[0].lines.insert(0, f"{name} = alloca [{count * dtype.itemsize} x i8], align 64")
    return Pointer(k, Address(name, 0), dtype)
