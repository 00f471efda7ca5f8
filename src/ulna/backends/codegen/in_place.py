"""Which results may share the memory of an argument, as a KV cache does from step to step.

A result that only overwrites parts of an argument is computed by copying the argument and then
scattering into the copy. If nothing else reads the argument, the two may be the same memory, and
the copy is then skipped. Such a run can be repeated, or abandoned halfway and started again.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ulna.backends.codegen.anchor import Anchor
from ulna.backends.codegen.buffers import BufferView, Contiguity
from ulna.backends.codegen.statements import Fusion
from ulna.ir.dims import product
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value
from ulna.ops.indexing import Scatter
from ulna.ops.movement import Reshape


class CacheCopy(Anchor):
    """A copy of its first operand that need not be made if that already is the result's memory."""


class InPlace(NamedTuple):
    """The positions of a result and an argument, and the statement that copies one to the other."""

    result: int
    argument: int
    copy: Fusion


def find_in_place(graph: Graph, statements: Iterable[object]) -> list[InPlace]:
    """`statements` compute `graph`, whose arguments and then results are in numbered slots."""
    arguments, results = graph.arguments, graph.results
    found = []
    for copy in statements:
        if not isinstance(copy, Fusion) or not _is_whole_slot(copy.view):
            continue
        assert copy.view.buffer.slot is not None
        result = copy.view.buffer.slot - len(arguments)
        source = _overwritten_argument(graph, results[result])
        if source is not None and _copied_value(copy) is source:
            found.append(InPlace(result, arguments.index(source), copy))
    return found


def _is_whole_slot(view: BufferView) -> bool:
    """Whether `view` is all of an argument or a result, in order."""
    is_whole = view.order == Contiguity.DENSE and view.start == 0
    return (
        is_whole and view.buffer.slot is not None and product(view.shape) == view.buffer.type.size
    )


def _overwritten_argument(graph: Graph, result: Value) -> Value | None:
    """The argument that `result` is made from by overwriting alone, if nothing else uses it."""
    value, is_overwritten = result, False
    while value not in graph.arguments:
        if value.node is None or not _keeps_places(value.node):
            return None
        is_overwritten |= not isinstance(value.node.op, Reshape)
        value = value.node.inputs[0]
        if is_overwritten and (len(graph.readers[value]) > 1 or value in graph.results):
            return None
    return value if is_overwritten else None


def _keeps_places(node: Node) -> bool:
    op = node.op
    return isinstance(op, Reshape | CacheCopy) or (isinstance(op, Scatter) and op.combine == "set")


def _copied_value(fusion: Fusion) -> Value | None:
    """The value that `fusion` does no more than copy, with any reshapes undone."""
    value = fusion.value
    if fusion.anchor and isinstance(fusion.anchor.op, CacheCopy) and value is fusion.anchor.output:
        value = fusion.anchor.inputs[0]
    while reshape := value.made_by(Reshape):
        (value,) = reshape[1]
    return value
