"""Loads and stores. None touches memory beyond the first and last element that it is asked for."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.backends.codegen.symbols import LaneVariable
from ulna.backends.cpu.irbuilder.function import Function
from ulna.backends.cpu.irbuilder.instructions import Address
from ulna.backends.cpu.irbuilder.lanes import analyse, runs
from ulna.backends.cpu.irbuilder.vector import Vector, concat, vector_type
from ulna.ir.dims import Dim, Expr, symbols_of
from ulna.ir.types import BOOL, INT32, INT64, UINT8, DType

# Elements this close together are loaded as one stretch and then picked out.
BRIDGED_GAP = 3


class Pointer:
    """Memory that holds `dtype`, from `offset` elements after `base`.

    Loads from `unchanging` memory are shared within a scope. An address is hidden from LLVM's
    strength reduction, whose time grows steeply with their number, unless the pointer is `stepped`
    through by an innermost loop, where every instruction counts.
    """

    def __init__(self, k: Function, base: Address, dtype: DType, unchanging: bool = False) -> None:
        self.k, self.base, self.dtype, self.unchanging = k, base, dtype, unchanging
        self.offset: Dim = 0
        self.stepped = self.rereads = False

    def _changed(self, **changes: object) -> Pointer:
        other = object.__new__(Pointer)
        vars(other).update(vars(self), **changes)
        return other

    @property
    def address(self) -> Address:
        return self.at(0)

    def as_type(self, dtype: DType) -> Pointer:
        if self.offset != 0 and dtype.itemsize != self.dtype.itemsize:
            return self._changed(base=self.address, offset=0, dtype=dtype)
        return self._changed(dtype=dtype)

    def for_stepping(self) -> Pointer:
        shift = self.offset.constant if isinstance(self.offset, Expr) else self.offset
        return self._changed(base=self.at(-shift), offset=shift, stepped=True)

    def for_rereading(self) -> Pointer:
        """Each load is made again, as an instruction's operand, and so holds no register."""
        return self._changed(unchanging=False, rereads=True)

    def __add__(self, offset: Dim) -> Pointer:
        return self._changed(offset=self.offset + offset)

    def at(self, offset: Dim) -> Address:
        """The address of an element, built up so that each loop adds only its own part."""
        address, k, offset = self.base, self.k, self.offset + offset
        if isinstance(offset, Expr):
            key = (address.name, self.dtype.itemsize, *offset.terms.items())
            if key not in (made := k.scopes[-1].made):
                for term in k.terms(offset):
                    address = self._advanced(address, str(term), term.depth)
                if not self.stepped:
                    address = Address(k.named(f"freeze {address}", address.depth), address.depth)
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

    def _read(self, text: str, dtype: DType, lanes: int) -> Vector:
        k = self.k
        if self.unchanging:
            return Vector(k, k.named(text, k.depth), dtype, lanes, k.depth)
        return k.result(text, dtype, lanes)

    def vector(self, offset: Dim, lanes: int = 1, dtype: DType | None = None) -> Vector:
        """Consecutive elements; or the bytes there, taken as another `dtype`."""
        held = self._held if dtype is None else dtype
        opcode = "load volatile" if self.rereads else "load"
        text = f"{opcode} {vector_type(held, lanes)}, {self.at(offset)}, align 1"
        return self._read(text, held, lanes).to(self.dtype if dtype is None else dtype)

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
            operands = [target, *self._masking(mask, lanes), zeros]
            text = self.k.call_text(kind.format(zeros.suffix), zeros.type, operands)
            return self._read(text, self._held, lanes).to(self.dtype)
        stretches = runs(access.pattern, BRIDGED_GAP)
        loaded = [self.vector(access.start + run.start, len(run)) for run in stretches]
        places = {at: n for n, at in enumerate(at for run in stretches for at in run)}
        order = [places[at] for at in access.pattern]
        return (
            concat(_transposed(loaded))
            if _is_transposition(order, stretches)
            else concat(loaded).shuffle(order)
        )

    def store(self, offset: Dim, value: Vector, mask: Vector | None = None) -> None:
        access = analyse(offset)
        if access.is_uniform:
            self.put(access.start, value)
        elif access.pattern is None or mask:
            target, kind, lanes = self._target(offset, "store", "scatter")
            value = value.to(self._held).splat(lanes)
            operands = [value, target, *self._masking(mask, lanes)]
            self.k.effect(self.k.call_text(kind.format(value.suffix), "void", operands))
        else:
            value = value.splat(len(access.pattern))
            lanes_at = {at: n for n, at in enumerate(access.pattern)}
            stretches = runs(access.pattern, 0)
            orders = [[lanes_at[at] for at in run] for run in stretches]
            if _is_transposition([n for order in orders for n in order], stretches):
                pieces = _transposed(value.split(len(stretches)))
            else:
                pieces = [value.shuffle(order) for order in orders]
            for run, piece in zip(stretches, pieces, strict=True):
                self.put(access.start + run.start, piece)

    def _masking(self, mask: Vector | None, lanes: int) -> tuple[Vector, Vector]:
        """The alignment and the mask, as LLVM 20 wants them. Later ones upgrade that form."""
        return self.k.constant(1, INT32), mask or self.k.constant(True, BOOL, lanes)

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

    def invariant(self, offset: int) -> Vector:
        """An int64 that does not change during the call, so it is loaded once, on entry."""
        return Vector(self.k, self.k.named(f"load i64, {self.at(offset)}", 0), INT64, 1, 0)

    def invariant_address(self, offset: int) -> Address:
        """The same for a stored address."""
        return Address(self.k.named(f"load ptr, {self.at(offset)}", 0), 0)

    def put_address(self, offset: Dim, address: Address) -> None:
        self.k.effect(f"store {address}, {self.at(offset)}")

    def prefetch(self, offset: Dim) -> None:
        """Ask for a cache line. The address need not be valid."""
        read, keep_near, data = (self.k.constant(n, np.dtype(np.int32)) for n in (0, 2, 1))
        self.k.call("llvm.prefetch.p0", self.at(offset), read, keep_near, data)

    # Words that threads share. Reads acquire and writes release.

    def load_acquire(self, offset: Dim) -> Vector:
        return self.k.result(f"load atomic i64, {self.at(offset)} acquire, align 8", INT64)

    def store_release(self, offset: Dim, value: Vector) -> None:
        self.k.effect(f"store atomic {value}, {self.at(offset)} release, align 8")

    def fetch_add(self, offset: Dim) -> Vector:
        """Add one to a word, and give what it was."""
        return self.k.result(f"atomicrmw add {self.at(offset)}, i64 1 acq_rel", INT64)

    def compare_exchange(self, offset: Dim, old: Vector, new: Vector) -> Vector:
        """Change a word from `old` to `new`, and say whether it was `old`."""
        pair = self.k.result(f"cmpxchg {self.at(offset)}, {old}, {new} acq_rel acquire", INT64)
        return self.k.result(f"extractvalue {{ i64, i1 }} {pair.name}, 1", BOOL)


def _is_transposition(order: list[int], stretches: Sequence[range]) -> bool:
    side = len(stretches)
    is_square = side in (4, 8) and all(len(run) == side for run in stretches)
    return is_square and order == [n % side * side + n // side for n in range(side * side)]


def _transposed(rows: list[Vector]) -> list[Vector]:
    """Each round exchanges one bit of the row's number with the same bit of the lane's."""
    side, rows = len(rows), list(rows)
    for bit in (1 << n for n in reversed(range(side.bit_length() - 1))):
        for row in (n for n in range(side) if not n & bit):
            a, b = rows[row], rows[row | bit]
            rows[row] = a.shuffle([side + n - bit if n & bit else n for n in range(side)], b)
            rows[row | bit] = a.shuffle([side + n if n & bit else n + bit for n in range(side)], b)
    return rows


def by_lane(k: Function, dim: Dim) -> Vector:
    """`dim` in int64, in each lane that its lane symbols have."""
    for symbol in symbols_of([dim]):
        if isinstance(symbol, LaneVariable) and symbol.values:
            k.bind(symbol, Vector.listing(k, np.array(symbol.values, np.int64)))
    return k.integer(dim)


def stack_memory(k: Function, dtype: DType, count: int) -> Pointer:
    name = k.fresh()
    k.scopes[0].lines.insert(0, f"{name} = alloca [{count * dtype.itemsize} x i8], align 64")
    return Pointer(k, Address(name, 0), dtype)
