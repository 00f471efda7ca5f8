"""The operators that ONNX Runtime's quantizers write.

Most become a float operator between Dequantize and Quantize, which `passes.fuse_qdq` then fuses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.errors import UnsupportedError
from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.operators.contraction import gemm_operands
from ulna.formats.onnx.operators.microsoft_attention import self_attention
from ulna.formats.onnx.operators.microsoft_fusions import plus
from ulna.formats.onnx.operators.pooling import average_pool
from ulna.formats.onnx.operators.quantized import (
    bias_of,
    integer_product,
    quantization_at,
    quantized_at,
)
from ulna.formats.onnx.quantization import (
    QuantParams,
    attach_quantization,
    folded,
    quantize_dynamically,
    raw_integers,
)
from ulna.formats.onnx.registry import MICROSOFT, operator, translate_as
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, ceil_div
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT32, INT64, UINT8, Quantization
from ulna.ops.blocks import BlockProduct, DecodeBlocks, repeat_blocks
from ulna.ops.contraction import FullyConnected
from ulna.ops.elementwise import Binary, cast, where
from ulna.ops.indexing import take
from ulna.ops.movement import (
    broadcast_to,
    channels_first,
    channels_last,
    check_axis,
    concat,
    narrow,
    reshape,
)
from ulna.ops.packing import Unpack
from ulna.ops.rearrange import split

# This many products of 255 by 255 fit in an int32.
_DEEPEST_INT32_SUM = 2**15

# The values of the 16 codes of bitsandbytes' FP4 and NF4 formats, relative to a block's absmax.
_FP4 = [sign * n / 12 for sign in (1, -1) for n in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = (
    *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
)


def _dequantized_input(node: OnnxNode, position: int) -> Value:
    """An input, dequantized with the scale and zero point in the two inputs that follow it."""
    return QuantParams.at(node, position + 1).decode(node.input(position))


def _quantized_output(node: OnnxNode, real: Value, position: int, like: int = 0) -> Value:
    """Quantize `real` with the scale at input `position`, to the dtype of input `like`."""
    return QuantParams.at(node, position).encode(real, node.input(like).dtype)


@operator("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def _arithmetic(node: OnnxNode) -> Value:
    a, b = _dequantized_input(node, 0), _dequantized_input(node, 3)
    return _quantized_output(node, a + b if node.operator == "QLinearAdd" else a * b, 6)


@operator(
    *("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearReduceMean"),
    *("QLinearAveragePool", "QLinearGlobalAveragePool"),
    domain=MICROSOFT,
)
def _unary_operator(node: OnnxNode) -> Value:
    x, is_last = _dequantized_input(node, 0), node.flag("channels_last")
    name, opset = node.operator.removeprefix("QLinear"), node.integer("opset", 13)
    if name == "Softmax" and not node.has("axis"):
        opset = 13  # Its default axis is the last in every opset.
    x = channels_first(x) if is_last else x
    if name == "AveragePool":
        y = average_pool(node, x, counts_overhang=True)
    else:
        y = translate_as(node, name, [x], opset)
    return _quantized_output(node, channels_last(y) if is_last else y, 3)


@operator("QLinearConcat", domain=MICROSOFT)
def _concat(node: OnnxNode) -> Value:
    parts = [_dequantized_input(node, position) for position in range(2, len(node.items), 3)]
    return _quantized_output(node, concat(parts, node.integer("axis")), 0, like=2)


@operator("QLinearWhere", domain=MICROSOFT)
def _where(node: OnnxNode) -> Value:
    return _quantized_output(
        node,
        where(node.input(0), _dequantized_input(node, 1), _dequantized_input(node, 4)),
        7,
        like=1,
    )


@operator("QGemm", domain=MICROSOFT)
def _gemm(node: OnnxNode) -> Value:
    b = quantized_at(node, 3, 0 if node.flag("transB") else 1)
    assert b.quantization
    held = b.quantization
    scales = np.multiply(held.scale, node.real("alpha", 1.0))
    b = attach_quantization(
        node.input(3), Quantization(held.dtype, scales, held.zero_point, held.axis)
    )
    a, weights = gemm_operands(node, quantized_at(node, 0), b)
    c, columns = node.optional(6), weights.shape[0]
    target = quantization_at(node, 7, a.dtype) if node.optional(7) else None
    if c is None or c.shape in ((columns,), (1, columns)):
        bias = bias_of(c and reshape(c, [columns]), a, weights)
        y = FullyConnected()(*filter(None, (a, weights, bias)), quantization=target)
    else:
        term = bias_of(broadcast_to(c, (a.shape[0], columns)), a, weights)
        assert term
        y = Binary("add")(FullyConnected()(a, weights), term, quantization=target)
    return raw_integers(y) if target else y


def _exact_product(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    """`integer_product`, summed in int64 over blocks of the depth if int32 could wrap."""
    axis = max(b.rank - 2, 0)
    depth = next((size for size in (b.shape[axis], a.shape[-1]) if isinstance(size, int)), 0)
    if depth <= _DEEPEST_INT32_SUM:
        return integer_product(a, b, a_zero, b_zero)
    sizes = [min(_DEEPEST_INT32_SUM, depth - n) for n in range(0, depth, _DEEPEST_INT32_SUM)]
    blocks = zip(split(a, sizes, -1), split(b, sizes, axis), strict=True)
    first, *others = (cast(integer_product(*pair, a_zero, b_zero), INT64) for pair in blocks)
    return sum(others, first)


def _dequantized_product(a: Value, b: Value, of_a: QuantParams, of_b: QuantParams) -> Value:
    total = cast(_exact_product(a, b, of_a.zero, of_b.zero), FLOAT32)
    scales = (reshape(s, ()) if s.type.size == 1 else s for s in (of_a.scale, of_b.scale))
    return cast(total * cast(next(scales) * next(scales), FLOAT32), of_b.scale.dtype)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def _matmul_to_float(node: OnnxNode) -> Value:
    of_a, of_b = (QuantParams(node.input(n), node.optional(n + 2)) for n in (2, 3))
    return plus(_dequantized_product(node.input(0), node.input(1), of_a, of_b), node.optional(6))


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def _dynamic_matmul(node: OnnxNode) -> Value:
    a, scale, zero = quantize_dynamically(node.input(0))
    y = _dequantized_product(a, node.input(1), QuantParams(scale, zero), QuantParams.at(node, 2))
    return plus(y, node.optional(4))


@operator("QAttention", domain=MICROSOFT)
def _attention(node: OnnxNode) -> Sequence[Value | None]:
    of_x, of_weights = (QuantParams(node.input(n), node.optional(n + 3)) for n in (3, 4))
    projected = _dequantized_product(node.input(0), node.input(1), of_x, of_weights)
    return self_attention(node.with_items([node.optional(n) for n in (0, 1, 2, 5, 8)]), projected)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def _embed(node: OnnxNode) -> Any:
    tables = [
        (table := node.optional(n))
        and QuantParams(node.input(n + 6), node.input(n + 11)).decode(table)
        for n in range(2, 7)
    ]
    items = [node.input(0), node.optional(1), *tables, node.optional(7)]
    return translate_as(node, "EmbedLayerNormalization", items, 1, MICROSOFT)


def _unpacked(packed: Value, bits: int, count: Dim) -> Value:
    """Unpack the first `count` integers of `bits` bits from each row of bytes."""
    require(bits in (2, 4, 8), f"a code cannot have {bits} bits")
    whole = packed if bits == 8 else Unpack(2**bits, 1, packed.shape[-1] * 8 // bits)(packed)
    return narrow(folded(whole), -1, 0, count)


def _block_zeros(zeros: Value | None, scales: Value, bits: int) -> Value:
    """A zero point for each scale, unpacked if need be. The default is the middle of the range."""
    if zeros is None:
        return constant(2 ** (bits - 1), UINT8)
    zeros = reshape(zeros, (*scales.shape[:-1], -1))
    return _unpacked(zeros, bits, scales.shape[-1]) if zeros.dtype == UINT8 else zeros


@operator("MatMulNBits", domain=MICROSOFT)
def _matmul_n_bits(node: OnnxNode) -> Value:
    # The lower levels permit 16-bit floats, but do not require them.
    int8_inputs = node.integer("accuracy_level", 0) == 4
    node.only_default(weight_prepacked=0)  # The other layouts are for CUDA kernels.
    x, depth, columns = node.input(0), node.integer("K"), node.integer("N")
    bits, block = node.integer("bits", 4), node.integer("block_size")
    require(block > 0, "the block size must be positive")
    codes = _unpacked(reshape(node.input(1), (columns, -1)), bits, depth)
    scales = reshape(node.input(2), (columns, ceil_div(depth, block)))
    parameters = [scales, _block_zeros(node.optional(3), scales, bits)]
    if groups := node.optional(4):
        block, parameters = (
            1,
            [take(p, narrow(groups, 0, 0, depth), 1) if p.rank else p for p in parameters],
        )
    if int8_inputs:
        bias = [cast(given, FLOAT32)] if (given := node.optional(5)) else []
        product = BlockProduct(block, int8_inputs=True)
        return cast(product(cast(x, FLOAT32), codes, *parameters, *bias), x.dtype)
    weights = cast(DecodeBlocks(1, block)(codes, *parameters), x.dtype)
    return FullyConnected()(*filter(None, (x, weights, node.optional(5))))


@operator("MatMulBnb4", domain=MICROSOFT)
def _matmul_bitsandbytes(node: OnnxNode) -> Value:
    """Blocks may span rows, and the high nibble of each byte comes first."""
    node.ignore("training_mode")
    x, depth, columns = node.input(0), node.integer("K"), node.integer("N")
    kind, block = node.integer("quant_type"), node.integer("block_size")
    require(kind in (0, 1) and block > 0, "it needs a quant_type of 0 or 1, and a positive block")
    if not node.flag("transB", True):
        raise UnsupportedError("its weights must be transposed")
    levels = np.array((_FP4, _NF4)[kind], FLOAT32)
    pairs = constant(levels[np.stack(np.divmod(np.arange(256), 16), axis=1)])
    numbers = reshape(take(pairs, cast(node.input(1), INT32), 0), [-1])
    scales = repeat_blocks(cast(reshape(node.input(2), [-1]), FLOAT32), 0, block, columns * depth)
    weights = reshape(narrow(numbers, 0, 0, columns * depth) * scales, (columns, depth))
    return FullyConnected()(x, cast(weights, x.dtype))


@operator("GatherBlockQuantized", domain=MICROSOFT)
def _gather_blocks(node: OnnxNode) -> Value:
    """Gather first and then dequantize, so that only the selected rows are decoded."""
    table, indices, bits = node.input(0), node.input(1), node.integer("bits", 4)
    axis = check_axis(node.integer("gather_axis", 0), table.rank)
    blocked = check_axis(node.integer("quantize_axis", 1), table.rank)
    if axis == blocked:
        raise UnsupportedError("it cannot gather along the axis of the blocks")
    codes, scales = (take(x, indices, axis, wraps=True) for x in (table, node.input(2)))
    zeros = (given := node.optional(3)) and take(given, indices, axis, wraps=True)
    if table.dtype == UINT8:
        codes = _unpacked(codes, bits, codes.shape[-1] * 8 // bits)
        zeros = _block_zeros(zeros, scales, bits)
    blocked += indices.rank - 1 if blocked > axis else 0
    return QuantParams(scales, zeros, blocked, node.integer("block_size", 128)).decode(codes)
