"""If: a control-flow operator if the branches have the same types, or else one inlined branch."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.errors import InputError, ModelError, UndecidedError
from ulna.formats.onnx.bodies import tensors_only
from ulna.formats.onnx.messages import GraphProto
from ulna.formats.onnx.node import Item, OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir.conditions import require
from ulna.ir.nodes import Node, Value
from ulna.ir.types import BOOL
from ulna.ops.closures import captured_by, closed
from ulna.ops.control import If
from ulna.ops.host import collect_definitions
from ulna.ops.movement import reshape


@operator("If")
def _if(node: OnnxNode) -> Sequence[Item]:
    then, otherwise = node.graph("then_branch"), node.graph("else_branch")
    flag = node.input(0)
    require(flag.dtype == BOOL, f"the condition must be bool, not {flag.dtype}")
    if node.known(0) is None and (
        results := _as_if_operator(node, reshape(flag, ()), then, otherwise)
    ):
        return results
    return node.scope.inline(then if node.number(0) else otherwise, [])


def _as_if_operator(node: OnnxNode, flag: Value, *protos: GraphProto) -> Sequence[Value] | None:
    """Build an `If` operator, or return None if that is not possible.

    Both branches must give the same types, and must be valid for every input size.
    """
    first, scope = Node.next_serial(), node.scope.without_run_values()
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
