"""If and Scan. A body becomes a graph of its own where its types allow, or else is inlined."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ulna.errors import InputError, ModelError, UndecidedError, UnsupportedError
from ulna.formats.onnx.bodies import check_unrolled, tensors_only
from ulna.formats.onnx.messages import GraphProto
from ulna.formats.onnx.node import Item, OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.formats.onnx.scope import undecided
from ulna.ir.conditions import require
from ulna.ir.nodes import Node, Value
from ulna.ir.types import BOOL
from ulna.ops.closures import captured_by, closed
from ulna.ops.control import If
from ulna.ops.host import collect_definitions
from ulna.ops.movement import move_axis, reshape
from ulna.ops.rearrange import stack
from ulna.ops.recurrent import scan


@operator("If")
def _if(node: OnnxNode) -> Sequence[Item]:
    then, otherwise = node.graph("then_branch"), node.graph("else_branch")
    flag = node.input(0)
    require(flag.dtype == BOOL, f"the condition must be bool, not {flag.dtype}")
    if node.known(0) is None and (results := _either(node, reshape(flag, ()), then, otherwise)):
        return results
    return node.scope.inline(then if node.number(0) else otherwise, [])


def _either(node: OnnxNode, flag: Value, *protos: GraphProto) -> Sequence[Value] | None:
    """An `If`, provided that both branches give the same types, and are valid at every size."""
    first, scope = Node.next_serial(), replace(node.scope, oracle=undecided)
    try:
        with collect_definitions() as definitions:
            branches = [tensors_only(scope.inline(proto, [])) for proto in protos]
    except (InputError, ModelError, UndecidedError):
        return None
    if definitions or len({tuple(value.type for value in branch) for branch in branches}) > 1:
        return None
    captured = captured_by([value for branch in branches for value in branch], [], first)
    then, otherwise = (closed(captured, branch) for branch in branches)
    if then.conditions or otherwise.conditions:
        return None
    return If(then, otherwise).apply([flag, *captured]).outputs


@operator("Scan")
def _scan(node: OnnxNode) -> Sequence[Value]:
    count = node.integer("num_scan_inputs")
    if node.opset >= 9:
        return _scan_axes(node, node.inputs, count, "scan_input_directions")
    if node.optional(0):
        raise UnsupportedError("it cannot take sequence lengths")
    batched = [node.input(n) for n in range(1, len(node.items))]
    return scan(lambda *operands: _scan_axes(node, operands, count, "directions"), [], batched)


def _scan_axes(
    node: OnnxNode, operands: Sequence[Value], count: int, directions: str
) -> list[Value]:
    require(0 < count <= len(operands), f"it cannot scan {count} of {len(operands)} inputs")
    carries = len(operands) - count

    def layout(values: Sequence[Value], *names: str) -> list[tuple[Value, int, int]]:
        axes, backward = (node.integers(name, ()) or (0,) * len(values) for name in names)
        require(len(axes) == len(backward) == len(values), f"{names} need {len(values)} entries")
        return list(zip(values, axes, [-1 if flag else 1 for flag in backward], strict=True))

    scanned = [
        move_axis(x, axis, 0)[::step]
        for x, axis, step in layout(operands[carries:], "scan_input_axes", directions)
    ]
    results = _scan_first_axis(node, operands[:carries], scanned)
    stacked = layout(results[carries:], "scan_output_axes", "scan_output_directions")
    return [*results[:carries], *(move_axis(y[::step], 0, axis) for y, axis, step in stacked)]


def _scan_first_axis(
    node: OnnxNode, carried: Sequence[Value], scanned: Sequence[Value]
) -> Sequence[Value]:
    body, scope = node.graph("body"), replace(node.scope, generator=None)

    def step(*arguments: Value) -> list[Value]:
        return tensors_only(scope.inline(body, arguments))

    def fixed_step(*arguments: Value) -> list[Value]:
        with collect_definitions() as definitions:
            results = step(*arguments)
        if definitions or any(a.type != b.type for a, b in zip(carried, results, strict=False)):
            raise UndecidedError("the body's sizes depend on its data")
        return results

    try:
        return scan(fixed_step, carried, scanned)
    except UndecidedError:
        length = int(scanned[0].shape[0])
    check_unrolled(length)
    rows = []
    for n in range(length):
        results = step(*carried, *(x[n] for x in scanned))
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*carried, *(stack(column, 0) for column in zip(*rows, strict=True))]
