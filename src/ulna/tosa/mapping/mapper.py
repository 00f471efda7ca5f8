"""The walk that gives each value its TOSA counterpart, and what rules use to make one.

TOSA's integers are signed and at most 32 bits wide, but for sums of 48. So uint8 and uint16 are
*held* less half their range, which keeps their order, and wider types as int32 where they fit.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ulna.errors import ModelError, UndecidedError, UnsupportedError
from ulna.ir.dims import Dim, is_static, static
from ulna.ir.graph import Graph, sort_nodes
from ulna.ir.nodes import Node, Op, Operand, Value, as_tuple, constant, origin
from ulna.ir.types import (
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    DType,
    TensorType,
    as_dtype,
    is_integer,
)
from ulna.ops.contraction import Conv, MatMul
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import as_value
from ulna.ops.evaluation import evaluate_node
from ulna.ops.host import HostOp
from ulna.ops.movement import Broadcast, Reshape
from ulna.tosa import schema
from ulna.tosa.mapping.ranges import INDICES, Ranges
from ulna.tosa.operators import Call, compute
from ulna.tosa.operators.resize import Resample
from ulna.tosa.signatures import needs_of
from ulna.tosa.tensors import ShapeOperand, name_of, type_name

F = TypeVar("F", bound=Callable[..., Any])
# A rule takes the mapper, the operator and its operands. It gives TOSA's values, or simpler ones
# of Ulna's that are mapped in turn, or None to leave the operator to its decomposition.
RULES: dict[type[Op], Callable[..., Value | Sequence[Value] | None]] = {}
# These may give sums of 48 bits, which are narrowed only when something reads them.
_ACCUMULATING = (Conv, ConvTranspose, MatMul, Resample, Reshape)
_AT_RUN_TIME = "its sizes or its work are known only at run time"
_OFFSETS = {UINT8: -128, UINT16: -32768}


class Operator(Op):
    """One of TOSA's operators. The attributes of control flow are the names of its `bodies`."""

    kind: str
    attributes: Any
    bodies: tuple[Graph, ...] = ()


class Refused(Op):
    """It stands for an operator that has no mapping, which matters only if it is still read."""

    reason: str
    # Wide integers are often only a part of what has a better reason.
    is_for_width: bool = False


class _TooWideError(UnsupportedError):
    def __init__(self, value: Value) -> None:
        super().__init__(f"its {value.dtype} values may not fit TOSA's 32 bits")


def maps(*kinds: type[Op]) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def held_dtype(dtype: DType) -> DType:
    return as_dtype(f"i{min(dtype.itemsize, 4)}") if is_integer(dtype) else dtype


def held_offset(dtype: DType) -> int:
    """What is added to a number of `dtype` to hold it."""
    return _OFFSETS.get(dtype, 0)


def held_sum_dtype(x: Value) -> DType:
    return {INT8: INT32, INT16: INT64}.get(held_dtype(x.dtype), x.dtype)


def made_by(value: Value, kind: str) -> Node | None:
    node = value.node
    return node if node and isinstance(node.op, Operator) and node.op.kind == kind else None


def _is_wide(dtype: DType) -> bool:
    return dtype in (UINT32, INT64, UINT64)


class Mapper:
    """With `exact`, an integer result that TOSA can only come near is refused."""

    def __init__(self, exact: bool) -> None:
        self.exact = exact
        self.ranges = Ranges(trusting=not exact)
        self._held: dict[Value, Value] = {}
        self._folded: dict[Value, Value] = {}

    def bind(self, argument: Value, held: Value | None = None) -> Value:
        """Give an argument of the graph its counterpart, by default a new one, and return that."""
        if _is_wide(argument.dtype) and not self.exact:
            self.ranges.known[argument] = INDICES
        held = held or Value(TensorType(argument.shape, held_dtype(argument.dtype)))
        self._held[argument] = self._held[held] = held
        return held

    def __getitem__(self, value: Value) -> Value:
        """`value` as TOSA holds it."""
        held = self.accumulator(value)
        if _is_wide(value.dtype) and not self.ranges.within(value):
            raise _TooWideError(value)
        return self.rescale(held, INT32, 2**14, 14) if held.dtype == INT64 else held

    def accumulator(self, value: Value) -> Value:
        """`value` as TOSA holds it, but in 48 bits if it is a sum that was made so."""
        for node in sort_nodes([value], self._held):
            self.visit(node)
        if value not in self._held:
            assert value.data is not None
            offset, dtype = held_offset(value.dtype), held_dtype(value.dtype)
            data = value.data.astype(INT32) + offset if offset else value.data
            self._held[value] = value if dtype == value.dtype else constant(data.astype(dtype))
        return self._held[value]

    def visit(self, node: Node) -> None:
        with origin(*node.origin) if node.origin else contextlib.nullcontext():
            try:
                results = [self.accumulator(value) for value in self._replacement(node)]
            except (ModelError, UndecidedError, UnsupportedError) as error:
                results = self.refuse(error, node.inputs, node.outputs)
        self._held.update(zip(node.outputs, results, strict=True))

    def refuse(
        self, error: Exception, operands: Sequence[Value], results: Sequence[Value]
    ) -> list[Value]:
        reason = _AT_RUN_TIME if isinstance(error, UndecidedError) else str(error)
        op = Refused(reason, isinstance(error, _TooWideError))
        types = [TensorType(value.shape, held_dtype(value.dtype)) for value in results]
        return self.apply(op, map(self.accumulator, operands), types)

    def _replacement(self, node: Node) -> Sequence[Value]:
        op, ends = node.op, node.inputs + node.outputs
        if isinstance(op, HostOp) or not all(is_static(value.shape) for value in ends):
            raise UnsupportedError(_AT_RUN_TIME)
        if self._fold(node):
            return [self._folded[value] for value in node.outputs]
        for value in () if isinstance(op, _ACCUMULATING) else node.outputs:
            if op.is_primitive and _is_wide(value.dtype) and not self.ranges.within(value):
                raise _TooWideError(value)
        operands = [self._folded.get(value, value) for value in node.inputs]
        results = RULES[type(op)](self, op, *operands) if type(op) in RULES else None
        if results is None and (results := op.decompose(*operands)) is None:
            raise UnsupportedError(f"TOSA has no operator for {op.name} on {ends[0].dtype}")
        return as_tuple(results)

    def _fold(self, node: Node) -> bool:
        """Work out what rules made of constants alone. A broadcast is smaller as it is."""
        operands = [self._folded.get(value, value).data for value in node.inputs]
        arrays = [data for data in operands if data is not None]
        if (
            len(arrays) < len(operands)
            or not node.op.is_primitive
            or isinstance(node.op, Broadcast)
        ):
            return False
        results = map(constant, evaluate_node(node, arrays))
        self._folded.update(zip(node.outputs, results, strict=True))
        return True

    def apply(self, op: Op, operands: Iterable[Value], types: Sequence[TensorType]) -> list[Value]:
        results = Node(op, list(operands), types).outputs
        self._held.update(zip(results, results, strict=True))
        return list(results)

    def emit(self, kind: str, *operands: Value, dtype: DType | None = None, **given: Any) -> Value:
        """An operator on held values. Its result is of `dtype`, or else of the first's."""
        table, dtype = schema.ATTRIBUTES[kind], dtype or operands[0].dtype
        attributes = table(
            **given, **{"nan_mode": "PROPAGATE"} if "nan_mode" in table.fields else {}
        )
        # TOSA cannot reshape 48 bits, but `rescale` takes such a reshape away again.
        if (kind, dtype) != ("RESHAPE", INT64):
            needs_of(kind, list(map(type_name, operands)), [name_of(dtype)], attributes)
        types = [value.type for value in compute(Call(kind, attributes, dtype), operands)]
        return self.apply(Operator(kind, attributes), operands, types)[0]

    def elementwise(self, kind: str, *operands: Value, **given: Any) -> Value:
        """An operator on values that are not yet held, whose ranks may differ."""
        return self.emit(kind, *self.aligned(*operands), **given)

    def aligned(self, *operands: Value) -> list[Value]:
        rank = max(value.rank for value in operands)
        return [self.reshape(self[x], (1,) * (rank - x.rank) + x.shape) for x in operands]

    def reshape(self, held: Value, shape: Iterable[Dim]) -> Value:
        sizes = static(shape)
        source = earlier.inputs[0] if (earlier := made_by(held, "RESHAPE")) else held
        if source.data is not None:
            return constant(source.data.reshape(sizes))
        return (
            source if source.shape == sizes else self.emit("RESHAPE", source, ShapeOperand(sizes))
        )

    def number(self, number: Operand, dtype: DType) -> Value:
        """A zero point or a filling for a tensor of `dtype`, as TOSA takes it."""
        return self.reshape(self[as_value(number, dtype)], [1])

    def rescale(
        self,
        held: Value,
        dtype: DType,
        multiplier: Any = 2**30,
        shift: Any = 30,
        zeros: tuple[int, int] = (0, 0),
        **given: Any,
    ) -> Value:
        """RESCALE, put before any reshape so that it directly follows what made the sums."""
        multipliers = constant(multiplier, INT16 if held.dtype == INT64 else INT32)
        count, source = int(multipliers.type.size), held
        earlier = made_by(held, "RESHAPE") if held.dtype.itemsize > 2 else None
        if earlier and count in (1, *earlier.inputs[0].shape[-1:]):
            source = earlier.inputs[0]
        result = self.emit(
            "RESCALE",
            source,
            *(self.reshape(x, [count]) for x in (multipliers, constant(shift, INT8))),
            constant([zeros[0]], held.dtype),
            constant([zeros[1]], dtype),
            dtype=dtype,
            scale32=held.dtype != INT64,
            per_channel=count > 1,
            **{"rounding_mode": "SINGLE_ROUND", **given},
        )
        return self.reshape(result, held.shape)

    def wide(self, x: Value) -> Value:
        """The numbers themselves of a tensor of integers or bools, as int32."""
        result, offset = self[x], held_offset(x.dtype)
        if x.data is not None:
            return constant(x.data.astype(INT32))
        if result.dtype != INT32:
            result = self.emit("CAST", result, dtype=INT32)
        if offset:
            result = self[result - offset]
        self.ranges.known[result] = self.ranges[x]
        return result

    def narrow(self, wide: Value, dtype: DType) -> Value:
        """Numbers in int32 as TOSA holds `dtype`. They wrap round if it is too small for them."""
        offset, held = held_offset(dtype), held_dtype(dtype)
        result = self[wide + offset if offset else wide]
        return result if held == INT32 else self.emit("CAST", result, dtype=held)
