"""Loop, translated to the fastest construct that its body allows.

A body is type-stable if each loop-carried value keeps its shape and element type.

| The loop                                            | Becomes                             |
|-----------------------------------------------------|-------------------------------------|
| is type-stable, with a trip count and no early exit | `Scan`                              |
| is type-stable, with no scan outputs                | `While`                             |
| is type-stable, with a modest count and early exit  | `Scan` whose body is an `If`        |
| changes shapes, or has unbounded scan outputs       | `HostLoop`, iterated in Python      |
| reads its sequences, or appends varying shapes      | `HostLoop` on each `RaggedList`     |
| does that a fixed number of times                   | unrolled copies of the body         |
| changes its structure                               | unrolled copies of the body         |

A sequence that the body only appends to is not carried. What is appended becomes a scan output.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ulna.errors import InputError, ModelError, UndecidedError
from ulna.formats.onnx.bodies import check_unrolled, tensors_only
from ulna.formats.onnx.declarations import declared_shape, open_type
from ulna.formats.onnx.node import Item, OnnxNode, TensorList
from ulna.formats.onnx.ragged import RaggedList
from ulna.formats.onnx.registry import operator
from ulna.formats.onnx.structure import names_read
from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, Expr, fresh_symbol, symbols_of
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value, constant
from ulna.ir.types import BOOL, INT64, Array, TensorType, limits
from ulna.ops.closures import captured_by, closed
from ulna.ops.control import If, Scan, While
from ulna.ops.host import Host, HostOp, collect_definitions, define_sizes
from ulna.ops.host_flow import covering_type
from ulna.ops.known import known, sizes_in
from ulna.ops.movement import Reshape, full, narrow, reshape
from ulna.ops.rearrange import stack

_MOST_SPARE_BYTES = 1 << 20


class _LoopBody(NamedTuple):
    """A loop body as a graph.

    Its arguments are the iteration number, the condition, the loop-carried values and `captured`.
    Its results are the first three of those for the next iteration, and then the scan outputs.
    """

    graph: Graph
    captured: list[Value]
    is_type_stable: bool
    never_exits_early: bool


@operator("Loop")
def _loop(node: OnnxNode) -> Sequence[Item]:
    limit = reshape(node.optional(0) or constant(limits(INT64)[1], INT64), ())
    flag = reshape(node.optional(1) or constant(True), ())
    require((limit.dtype, flag.dtype) == (INT64, BOOL), "it needs an int64 count and a bool")
    appended = _appended_sequences(node)
    others = [item for n, item in enumerate(node.items[2:]) if n not in appended]
    try:
        carried = [constant(0, INT64), flag, *tensors_only(others)]
        body = _trace(carried, partial(_iterate_appending, node, appended), len(appended))
    except UndecidedError:
        return _with_ragged_lists(node, limit, flag) or _unrolled(node, limit, flag)
    outputs = _as_operator(node, body, limit, carried)
    results: list[Item] = list(outputs[: len(outputs) - len(appended)])
    for (position, initial), rows in zip(appended.items(), outputs[len(results) :], strict=True):
        results.insert(position, TensorList((*initial.tensors, rows), ends_in_stack=True))
    return results


def _appended_sequences(node: OnnxNode) -> dict[int, TensorList]:
    """By position, the carried sequences that the body appends one tensor to and never reads."""
    body, found = node.graph("body"), {}
    reads = Counter(name for inner in body.node for name in names_read(inner))
    reads.update(info.name for info in body.output)
    appends = {
        (inner.input[0], *inner.output)
        for inner in body.node
        if inner.op_type == "SequenceInsert" and len([*filter(None, inner.input)]) == 2
    }
    ends = zip(node.items[2:], body.input[2:], body.output[1:], strict=False)
    for position, (item, before, after) in enumerate(ends):
        is_append = (before.name, after.name) in appends
        is_unread = reads[before.name] == reads[after.name] == 1
        if type(item) is TensorList and not item.ends_in_stack and is_append and is_unread:
            found[position] = item
    return found


def _as_operator(
    node: OnnxNode, body: _LoopBody, limit: Value, carried: list[Value]
) -> Sequence[Value]:
    """The last values of the loop-carried tensors, and then the scan outputs."""
    operands, stacks = carried + body.captured, len(body.graph.results) > len(carried)
    counted = body.never_exits_early and node.optional(0) and (stacks or known(limit) is not None)
    if body.is_type_stable and counted:
        length = dims.maximum(sizes_in(limit)[0], 0)
        return Scan(body.graph, length, len(carried), 0).apply(operands).outputs[2:]
    if body.is_type_stable and not stacks:
        return _while(body.graph, operands, limit)[2:]
    if body.is_type_stable and (
        most := _bounded_trip_count(limit, body.graph.results[len(carried) :])
    ):
        return _predicated_scan(body.graph, operands, most, len(carried))[2:]
    return HostLoop.around(body.graph, len(carried)).apply([limit, *operands]).outputs


def _iterate(node: OnnxNode, count: Value, flag: Value, carried: Sequence[Item]) -> list[Item]:
    """Inline the body once. Returns the next condition, carried values and scan outputs."""
    body = node.graph("body")
    # A body may declare the iteration number and the condition as vectors of one element.
    shaped = [
        reshape(value, (1,) * len(declared_shape(info) or ()))
        for value, info in zip((count, flag), body.input, strict=False)
    ]
    scope = node.scope.in_iteration(count)
    condition, *results = scope.inline(body, [*shaped, *carried])
    require(len(results) >= len(carried), "the body gives fewer values than it carries")
    return [reshape(tensors_only([condition])[0], ()), *results]


def _iterate_appending(
    node: OnnxNode, appended: Collection[int], arguments: Sequence[Value]
) -> list[Value]:
    """As `_iterate`, with what is appended to the sequences at these positions as last results."""
    count, flag, *tensors = arguments
    carried: list[Item] = list(tensors)
    for position in appended:
        carried.insert(position, TensorList(()))
    kept: list[Item] = []
    rows: list[Item] = []
    # The condition comes first.
    for position, item in enumerate(_iterate(node, count, flag, carried), -1):
        if position in appended and isinstance(item, TensorList):
            rows += item.tensors
        else:
            kept.append(item)
    return tensors_only([*kept, *rows])


def _with_ragged_lists(node: OnnxNode, limit: Value, flag: Value) -> list[Item] | None:
    """The loop's results, if it can carry each sequence as two tensors and need not be unrolled."""
    items = node.items[2:]
    if not any(isinstance(item, TensorList) for item in items):
        return None
    # By position, an empty list of the type that a sequence has had in every iteration so far.
    blanks: dict[int, RaggedList] = {}

    def flattened(items: Sequence[Item]) -> list[Value]:
        tensors: list[Value] = []
        for position, item in enumerate(items):
            if position in blanks and isinstance(item, TensorList):
                ragged = blanks[position].extended(item)
                blanks[position] = replace(blanks[position], row=ragged.row)
                tensors += ragged.tensors
            else:
                tensors += tensors_only([item])
        return tensors

    def unflattened(tensors: Sequence[Value]) -> list[Item]:
        items: list[Item] = [*tensors]
        for n, blank in blanks.items():
            items[n : n + 2] = [replace(blank, tensors=tuple(tensors_only(items[n : n + 2])))]
        return items

    def iterate(arguments: Sequence[Value]) -> list[Value]:
        condition, *results = _iterate(node, arguments[0], arguments[1], unflattened(arguments[2:]))
        return [*tensors_only([condition]), *flattened(results)]

    try:
        # A sequence that starts empty shows its type after the first iteration.
        with collect_definitions():
            first = _iterate(node, constant(0, INT64), flag, items)[1:]
        for position, (item, later) in enumerate(zip(items, first, strict=False)):
            if isinstance(item, TensorList):
                blanks[position] = RaggedList.empty_like(item if item.tensors else later)
        carried, rows = [constant(0, INT64), flag, *flattened(items)], None
        while rows != (rows := [blank.row for blank in blanks.values()]):
            body = _trace(carried, iterate, 0)
    except (ModelError, UndecidedError):
        return None
    count = known(limit)
    if body.never_exits_early and count is not None and isinstance(count.item(), int):
        return None
    return unflattened(_as_operator(node, body, limit, carried))


def _trace(
    initial: Sequence[Value], iterate: Callable[[Sequence[Value]], list[Value]], appended: int
) -> _LoopBody:
    """Translate the body, with a symbol for each size that changes between iterations.

    The last `appended` results of `iterate` are tensors that it appends to sequences.
    """
    types = [value.type for value in initial]
    varying: set[Dim] = set()
    while True:
        first, arguments = Node.next_serial(), [Value(type) for type in types]
        count, flag, *_ = arguments
        with collect_definitions() as definitions:
            results = [count + 1, *iterate(arguments)]
        wider = [covering_type(a, b.type, varying) for a, b in zip(types, results, strict=False)]
        if wider == types:
            break
        types = wider
    captured = captured_by(results + definitions, arguments, first)
    if varying or definitions:
        steady = symbols_of(size for x in (*initial, *captured) for size in x.shape)
        rows = results[len(results) - appended :]
        if not symbols_of(size for row in rows for size in row.shape) <= steady:
            raise UndecidedError("a loop appends tensors whose shapes may differ")
    graph = closed(arguments + captured, results, definitions)
    never_exits_early = _is_true(initial[1]) and (
        _source(results[1]) is flag or _is_true(results[1])
    )
    return _LoopBody(graph, captured, not (varying or definitions), never_exits_early)


def _is_true(flag: Value) -> bool:
    array = known(flag)
    return array is not None and bool(array)


def _source(value: Value) -> Value:
    while reshaped := value.made_by(Reshape):
        (value,) = reshaped[1]
    return value


def _while(body: Graph, operands: Sequence[Value], limit: Value) -> Sequence[Value]:
    types = [value.type for value in (*operands, limit)]
    condition = Graph.trace(lambda count, flag, *rest: flag & (count < rest[-1]), types)
    body = Graph.between([*body.arguments, Value(limit.type)], body.results)
    return While(condition, body).apply([*operands, limit]).outputs


def _bounded_trip_count(limit: Value, rows: Sequence[Value]) -> Dim | None:
    """The trip count, if it is reasonable to allocate scan outputs for all the iterations.

    That is so if the count is a formula of the inputs' sizes, or if the outputs would be small.
    """
    array = known(limit)
    if array is None:
        return None
    most: Dim = dims.maximum(array.item(), 0)
    room = most * sum(row.type.nbytes + 1 for row in rows)
    return most if isinstance(most, Expr) or dims.bounds(room)[1] <= _MOST_SPARE_BYTES else None


def _predicated_scan(
    body: Graph, operands: Sequence[Value], most: Dim, carries: int
) -> list[Value]:
    """Run all `most` iterations, skipping the body once the condition is false."""

    def skip(*arguments: Value) -> list[Value]:
        blanks = (full(row.shape, 0, row.dtype) for row in body.results[carries:])
        return [*arguments[:carries], *blanks]

    types = [value.type for value in operands]
    either = If(body, Graph.trace(skip, types))
    step = Graph.trace(lambda *arguments: either.apply([arguments[1], *arguments]).outputs, types)
    results = Scan(step, most, carries, 0).apply(operands).outputs
    (count,) = define_sizes(results[0])
    return [*results[:carries], *(narrow(rows, 0, 0, count) for rows in results[carries:])]


class HostLoop(HostOp):
    """A loop that the runtime iterates, with one call of `body` for each iteration.

    The operands are the trip count and then the arguments of `body`, which `_LoopBody` describes.
    """

    body: Graph
    carries: int
    results: tuple[TensorType, ...]

    @staticmethod
    def around(body: Graph, carries: int) -> HostLoop:
        def opened(value: Value, *leading: Dim) -> TensorType:
            sizes = (size if isinstance(size, int) else fresh_symbol() for size in value.shape)
            return value.type.with_shape((*leading, *sizes))

        count = fresh_symbol()
        stacked = (opened(value, count) for value in body.results[carries:])
        return HostLoop(body, carries, (*map(opened, body.arguments[2:carries]), *stacked))

    def infer(self, *operands: TensorType) -> Sequence[TensorType]:
        return self.results

    def run(self, host: Host, *operands: Array) -> Sequence[Array]:
        limit, *values = operands
        rows = []
        while values[1] and values[0] < limit:
            results = host.run(self.body, values)
            values[: self.carries] = results[: self.carries]
            rows.append(results[self.carries :])
        stacked = [
            _stacked([row[n] for row in rows], type)
            for n, type in enumerate(self.results[self.carries - 2 :])
        ]
        return values[2 : self.carries] + stacked


def _stacked(parts: Sequence[Array], type: TensorType) -> Array:
    if not parts:
        return np.empty([size if isinstance(size, int) else 0 for size in type.shape], type.dtype)
    if len(shapes := {part.shape for part in parts}) > 1:
        raise InputError(f"a loop cannot stack tensors of the shapes {sorted(shapes)}")
    return np.stack(parts)


def _unrolled(node: OnnxNode, limit: Value, flag: Value) -> list[Item]:
    carried, most = node.items[2:], node.scope.elements(limit).item()
    rows: list[list[Value]] = []
    while len(rows) < most and node.scope.elements(flag):
        check_unrolled(len(rows) + 1)
        condition, *results = _iterate(node, constant(len(rows), INT64), flag, carried)
        (flag,), carried = tensors_only([condition]), results[: len(carried)]
        rows.append(tensors_only(results[len(carried) :]))
    if not rows:
        declared = map(open_type, node.graph("body").output[1 + len(carried) :])
        empty = (_stacked([], type.with_shape((0, *type.shape))) for type in declared)
        return [*carried, *map(constant, empty)]
    return [*carried, *(stack(column, 0) for column in zip(*rows, strict=True))]
