"""Mixture-of-experts layers. Each token gathers only its own experts' weights, still packed."""

from __future__ import annotations

import math
from collections.abc import Callable

from ulna.errors import UnsupportedError
from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.operators.microsoft_fusions import plus
from ulna.formats.onnx.registry import MICROSOFT, operator
from ulna.ir.conditions import require, require_equal
from ulna.ir.dims import product
from ulna.ir.nodes import Op, Value
from ulna.ir.types import FLOAT32, INT32, UINT8
from ulna.ops.activations import Gelu, Swish
from ulna.ops.elementwise import Clamp, cast
from ulna.ops.indexing import take, take_along_axis
from ulna.ops.movement import full, move_axis, narrow, reshape
from ulna.ops.normalization import Softmax
from ulna.ops.packing import Unpack
from ulna.ops.rearrange import split
from ulna.ops.reduction import TopK, reduce

# Applies one projection. Its arguments are the projection's number (0 for fc1, 1 for fc2), the rows
# `[tokens, 1 or k, inputs]`, and the chosen experts `[tokens, k]`.
_Project = Callable[[int, Value, Value], Value]

_ACTIVATIONS: dict[str, Op] = {
    "relu": Clamp(0),
    "gelu": Gelu(approximate=True),
    "silu": Swish(),
    "identity": Clamp(),
}


@operator("MoE", domain=MICROSOFT)
def _mixture(node: OnnxNode) -> Value:
    def project(number: int, rows: Value, experts: Value) -> Value:
        weights, bias = node.input(2 + 2 * number), node.optional(3 + 2 * number)
        weights = reshape(weights, (weights.shape[0], -1, rows.shape[2]))
        terms = cast(take(weights, experts, 0), FLOAT32) * rows[:, :, None]
        return plus(reduce("add", terms, [3], keep=False), bias and take(bias, experts, 0))

    if node.optional(6) is not None:
        raise UnsupportedError("a third projection must be fused with the first")
    probabilities = Softmax(1)(cast(node.input(1), FLOAT32))
    routing_weights, experts = TopK(node.integer("k", 1), 1).apply([probabilities]).outputs
    if node.flag("normalize_routing_weights"):
        routing_weights /= reduce("add", routing_weights, [1])
    return _run_experts(node, project, experts, routing_weights)


@operator("QMoE", domain=MICROSOFT)
def _quantized_mixture(node: OnnxNode) -> Value:
    node.ignore("accuracy_level", "block_size")  # The scales' shape gives the block size.
    node.ignore("fc3_expert_weight_bits")  # A third projection is refused below.
    node.choice("quant_type", ["int"], "int")
    if node.optional(8) is not None or node.integer("weights_prepacked", -1) == 1:
        raise UnsupportedError("it needs two projections, whose weights are not packed for a GPU")
    scores, normalizes = cast(node.input(1), FLOAT32), node.flag("normalize_routing_weights")
    best, experts = TopK(node.integer("k", 1), 1).apply([scores]).outputs
    routing_weights = Softmax(1)(best)
    if (given := node.optional(14)) is not None:
        routing_weights = take_along_axis(cast(given, FLOAT32), experts, 1)
        routing_weights = (
            routing_weights / reduce("add", routing_weights, [1]) if normalizes else routing_weights
        )
    return _run_experts(
        node, lambda *operands: _quantized_projection(node, *operands), experts, routing_weights
    )


def _quantized_projection(node: OnnxNode, number: int, rows: Value, experts: Value) -> Value:
    bits = node.integer(f"fc{number + 1}_expert_weight_bits", node.integer("expert_weight_bits", 4))
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"its weights must have 2, 4 or 8 bits, not {bits}")
    packed, scales, bias = (
        node.input(2 + 3 * number),
        node.input(3 + 3 * number),
        node.optional(4 + 3 * number),
    )
    require(packed.dtype == UINT8 and scales.rank in (2, 3), "it needs bytes, and scales by row")
    per_byte, blocks = 8 // bits, scales.shape[2] if scales.rank == 3 else 1
    require_equal(rows.shape[2] % (blocks * per_byte), 0, "a block must fill whole bytes")
    zeros = full((), 2 ** (bits - 1), UINT8)
    if (given := node.optional(11 + number)) is not None:
        codes = Unpack(2**bits, 1, given.shape[-1] * per_byte)(take(given, experts, 0))
        zeros = reshape(narrow(codes, -1, 0, scales.shape[-1]), (*experts.shape, -1, blocks, 1))
    packed = cast(take(reshape(packed, (*scales.shape[:2], blocks, -1)), experts, 0), INT32)
    # Deinterleave the inputs by position within a byte, so that the unpacked weights need not be
    # interleaved.
    planes = move_axis(reshape(rows, (*rows.shape[:2], 1, *packed.shape[3:], per_byte)), -1, 0)
    first, *others = (
        cast((packed >> n * bits & 2**bits - 1) - cast(zeros, INT32), FLOAT32) * planes[n]
        for n in range(per_byte)
    )
    scales = reshape(cast(take(scales, experts, 0), FLOAT32), (*packed.shape[:4], 1))
    totals = reduce("add", sum(others, first) * scales, [3, 4], keep=False)
    return plus(totals, bias and take(bias, experts, 0))


def _run_experts(
    node: OnnxNode, project: _Project, experts: Value, routing_weights: Value
) -> Value:
    """Run each token through its `experts`, and sum their results weighted by `routing_weights`."""
    node.only_default(use_sparse_mixer=0)
    x = node.input(0)
    require(x.rank in (2, 3), "the input needs two axes, or three")
    rows = reshape(cast(x, FLOAT32), (product(x.shape[:-1]), 1, x.shape[-1]))
    results = project(1, _activated(node, project(0, rows, experts)), experts)
    return reshape(cast(reduce("add", results * routing_weights[..., None], [1]), x.dtype), x.shape)


def _activated(node: OnnxNode, x: Value) -> Value:
    name = node.choice("activation_type", [*_ACTIVATIONS, "swiglu"], "relu")
    alpha, beta = node.real("activation_alpha", 1), node.real("activation_beta", 0)
    limit, fusion = node.real("swiglu_limit", math.inf), node.integer("swiglu_fusion", 0)
    clamps_last = node.flag("swiglu_limit_after_activation")
    if name != "swiglu":
        return _ACTIVATIONS[name](x)
    gate, linear = split(x, 2, 2) if fusion == 2 else (x[..., ::2], x[..., 1::2])
    cap, swish = Clamp(high=limit), Swish(alpha)
    gate = cap(swish(gate)) if clamps_last else swish(cap(gate))
    return gate * (Clamp(-limit, limit)(linear) + beta)
