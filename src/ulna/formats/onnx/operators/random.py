"""Random operators and Dropout. ONNX specifies no generator, so the numbers are Ulna's own."""

from __future__ import annotations

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.randomness import DISTRIBUTIONS, for_layer
from ulna.formats.onnx.registry import operator
from ulna.ir.nodes import Value, constant
from ulna.ir.types import BOOL, FLOAT32, INT32
from ulna.ops.elementwise import cast, where, widen
from ulna.ops.movement import full, reshape
from ulna.ops.random import Random


def _random(node: OnnxNode) -> Random:
    assert node.scope.generator
    seed = node.integer("seed", None) if node.operator == "Dropout" else node.real("seed", None)
    key = None if seed is None else hash(seed) % 2**64
    return Random(for_layer(node.scope.generator, next(node.scope.random_layers), key))


@operator(*DISTRIBUTIONS)
def _distribution(node: OnnxNode) -> Value:
    like = node.input(0) if node.operator.endswith("Like") else None
    shape = like.shape if like else node.integers("shape")
    dtype = node.dtype("dtype", like.dtype if like else FLOAT32)
    if "Normal" in node.operator:
        drawn = _random(node).normal(shape) * node.real("scale", 1) + node.real("mean", 0)
    else:
        low, high = node.real("low", 0), node.real("high", 1)
        drawn = _random(node).uniform(shape) * (high - low) + low
    return cast(drawn, dtype)


@operator("Bernoulli")
def _bernoulli(node: OnnxNode) -> Value:
    probabilities = node.input(0)
    hits = _random(node).uniform(probabilities.shape) < cast(probabilities, FLOAT32)
    return cast(hits, node.dtype("dtype", probabilities.dtype))


@operator("Multinomial")
def _multinomial(node: OnnxNode) -> Value:
    classes = _random(node).multinomial(node.input(0), node.integer("sample_size", 1))
    return cast(classes, node.dtype("dtype", INT32))


@operator("Dropout")
def _dropout(node: OnnxNode) -> list[Value]:
    x, training = node.input(0), node.optional(2)
    node.ignore("ratio", "seed")
    if training is None or (
        (constant_mode := node.known(2)) is not None and not constant_mode.any()
    ):
        return [x, full(x.shape, 1, BOOL if node.opset >= 10 else x.dtype)]
    ratio = reshape(cast(node.optional(1) or constant(0.5), FLOAT32), ())
    ratio = where(reshape(training, ()), ratio, 0)
    kept, wide = _random(node).uniform(x.shape) >= ratio, widen(x)
    return [cast(where(kept, wide / (1 - cast(ratio, wide.dtype)), 0), x.dtype), kept]
