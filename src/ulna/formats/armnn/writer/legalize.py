"""Legalization: rewrite a graph until each node is one of Arm NN's layers.

Each node is translated directly if possible. If not, a quantized node is computed in floats, as Arm
NN's reference backend does too, and any other node is decomposed. The resulting nodes are then
legalized in turn.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ulna.builder.operands import folded
from ulna.errors import UnsupportedError
from ulna.formats.armnn.tensors import info_of
from ulna.formats.armnn.writer import arithmetic, contraction, images, movement
from ulna.formats.armnn.writer.context import ArmnnLayer, NodeContext, Translation
from ulna.ir.dims import is_static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Op, Value, as_tuple
from ulna.ir.rewrite import Replacement, Uses, rewrite
from ulna.ir.types import FLOAT32, is_float
from ulna.ops.contraction import FullyConnected
from ulna.ops.elementwise import Clamp
from ulna.ops.host import HostOp
from ulna.ops.movement import Concat
from ulna.ops.placeholders import StandIn
from ulna.ops.quantized import Convert, RawIntegers, Reinterpret, dequantize, quantize
from ulna.options import Options
from ulna.passes.optimizer import Optimizer
from ulna.passes.pipeline import Purpose, canonicalize

_TRANSLATIONS: dict[type[Op], Translation] = {
    **arithmetic.TRANSLATIONS,
    **contraction.TRANSLATIONS,
    **images.TRANSLATIONS,
    **movement.TRANSLATIONS,
}
# These are translated whatever their operands' quantization.
_CONVERSIONS = (Convert, Reinterpret, StandIn)


def translate(context: NodeContext) -> Value | Sequence[Value] | None:
    """The node as layers of the latest release, and perhaps simpler operators; or None."""
    return _TRANSLATIONS[type(context.op)](context)


def legalize(graph: Graph, translation: Translation = translate) -> Graph:
    """`graph` as `ArmnnLayer` nodes. One error lists everything that Arm NN cannot express."""
    if dynamic := {n: list(v.shape) for n, v in graph.inputs.items() if not is_static(v.shape)}:
        raise UnsupportedError(
            f"Arm NN's format needs fixed shapes; give input_shapes for {dynamic}"
        )
    legalizer = _Legalizer(translation)
    problems = legalizer.problems
    problems.update({f"the state {s.name!r}": "a network keeps none" for s in graph.states})
    for name, value in (*graph.inputs.items(), *graph.outputs.items()):
        try:
            info_of(value.type)
        except UnsupportedError as error:
            problems[f"the tensor {name!r}"] = str(error)
    # As under reference rounding, floats that the source model quantizes itself stay floats.
    optimizer = Optimizer(Options(rounding="reference"))
    graph = rewrite(canonicalize(graph, optimizer, Purpose.KEEP_LAYERS), legalizer)
    if problems:
        listed = "".join(f"\n  {what}: {why}" for what, why in problems.items())
        raise UnsupportedError(f"Arm NN's format cannot express:{listed}")
    return dataclasses.replace(graph, definitions=())


class _Legalizer:
    def __init__(self, translation: Translation) -> None:
        self.translation = translation
        self.problems: dict[str, str] = {}

    def __call__(self, node: Node, uses: Uses) -> Replacement:
        if isinstance(node.op, ArmnnLayer):
            return None
        try:
            parts = as_tuple(self._parts(node))
        except UnsupportedError as error:
            layers = ", ".join(f"{layer.name} ({layer.operator})" for layer in node.origin)
            self.problems.setdefault(layers or node.op.name, str(error))
            return None
        return rewrite(Graph.between(dict.fromkeys(node.inputs), parts), self).results

    def _parts(self, node: Node) -> Value | Sequence[Value]:
        if _is_constant(node):
            return [folded(value) for value in node.outputs]
        if isinstance(node.op, RawIntegers):
            return node.op.op(*node.inputs, quantization=node.output.quantization)
        reason = UnsupportedError(f"no layer computes this {node.op.name}")
        if type(node.op) in _TRANSLATIONS and _has_compatible_types(node):
            try:
                if (parts := self.translation(NodeContext(node))) is not None:
                    return parts
            except UnsupportedError as error:
                reason = error
        if node.op.takes_quantized_types or isinstance(node.op, _CONVERSIONS):
            raise reason
        if node.is_quantized and not (_only_moves(node) and not node.op.is_primitive):
            return _in_floats(node)
        if _decomposes_into_itself(node) or (parts := node.op.decompose(*node.inputs)) is None:
            raise reason
        return parts


def _decomposes_into_itself(node: Node) -> bool:
    """A FullyConnected decomposes into a MatMul, which constant float weights turn back again."""
    if not isinstance(node.op, FullyConnected):
        return False
    return node.inputs[1].data is not None and is_float(node.inputs[0].dtype)


def _is_constant(node: Node) -> bool:
    computable = not isinstance(node.op, HostOp | StandIn)
    sized = all(is_static(value.shape) for value in node.outputs)
    return computable and sized and all(value.data is not None for value in node.inputs)


def _reals(node: Node) -> list[Value]:
    return [value for value in node.inputs + node.outputs if value.type.real.dtype == FLOAT32]


def _only_moves(node: Node) -> bool:
    return node.op.copies_elements and len({value.quantization for value in _reals(node)}) == 1


def _has_compatible_types(node: Node) -> bool:
    """Whether the node's real-valued tensors are quantized compatibly, as Arm NN's layers need."""
    if not node.is_quantized or isinstance(node.op, (*_CONVERSIONS, *contraction.TRANSLATIONS)):
        return True
    quantizations = [value.quantization for value in _reals(node)]
    if not all(q and q.axis is None and q.dtype.itemsize <= 2 for q in quantizations):
        return False
    if node.op.copies_elements and not isinstance(node.op, Clamp | Concat):
        return _only_moves(node)
    return len({q.dtype for q in quantizations if q}) == 1


def _in_floats(node: Node) -> list[Value]:
    results = node.op.apply([dequantize(value) for value in node.inputs]).outputs
    return [
        quantize(result, old.quantization) if old.quantization else result
        for result, old in zip(results, node.outputs, strict=True)
    ]
