"""Writing any graph as a `.tflite` file of builtin operators.

`kernels` knows what LiteRT's operators take. The modules named after families of operators
translate to those, `fusion` fuses activations, and `serialize` builds the file's tables.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ulna.files import write_parts
from ulna.formats.tflite.options import ShapeOptions
from ulna.formats.tflite.writer import control, elementwise, layers, movement, reduction
from ulna.formats.tflite.writer.fusion import fuse_activations, fuse_pixel_shuffles
from ulna.formats.tflite.writer.kernels import builtin, tensor_type_name
from ulna.formats.tflite.writer.quantization import harmonized, with_signed_activations
from ulna.formats.tflite.writer.serialize import serialize
from ulna.formats.writing.expansions import EXPANSIONS
from ulna.formats.writing.legalize import Target, canonical, legalize
from ulna.formats.writing.operators import Translations
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import Replacement
from ulna.ir.types import INT32, TensorType, is_float

_TRANSLATIONS = Translations()
for _family in (control, elementwise, layers, movement, reduction):
    _TRANSLATIONS.update(_family.TRANSLATIONS)


def _translate(node: Node) -> Replacement:
    if node.is_quantized and not node.op.takes_quantized_types:
        return harmonized(node, _TRANSLATIONS)
    return _TRANSLATIONS(node)


def _prepare(graph: Graph) -> Graph:
    return with_signed_activations(fuse_pixel_shuffles(graph))


def _shape_of(x: Value) -> Value:
    return builtin("SHAPE", [x], TensorType((x.rank,), INT32), ShapeOptions(out_type="INT32"))


_TARGET = Target(
    "TFLite",
    _translate,
    lambda type: tensor_type_name(type.dtype),
    EXPANSIONS,
    _prepare,
    fuse_activations,
    _shape_of,
    has_state=True,
)


def write_model(graphs: Sequence[Graph], path: Path) -> dict[str, list[str]]:
    """Save `graphs` as the signatures of one file."""
    graphs = list(map(canonical, graphs))
    legal = [legalize(graph, _TARGET) for graph in graphs]
    write_parts(path, serialize(legal, [graph.conditions for graph in graphs]))
    return _floats_of(legal[0])


def _floats_of(graph: Graph) -> dict[str, list[str]]:
    """The ends and the layers of a quantized model that are floats, which no NPU takes."""
    if not any(value.quantization for node in graph.nodes for value in node.outputs):
        return {}
    ends = [n for n, value in {**graph.inputs, **graph.outputs}.items() if is_float(value.dtype)]
    layers = {
        node.origin[-1].name if node.origin else node.op.name: None
        for node in graph.nodes
        if node.op.name not in ("QUANTIZE", "DEQUANTIZE")
        if any(is_float(value.dtype) for value in node.inputs + node.outputs)
    }
    return {
        key: found for key, found in (("float_ends", ends), ("float_layers", [*layers])) if found
    }
