"""Convolutions, matrix products and LSTMs as Arm NN's layers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.builder.recurrent import ACTIVATIONS
from ulna.formats.armnn import schema
from ulna.formats.armnn.layers.recurrent import CELL_ACTIVATIONS, GATES, gate_fields
from ulna.formats.armnn.tensors import tensor_of
from ulna.formats.armnn.writer.context import NodeContext, Translation
from ulna.formats.armnn.writer.images import geometry
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import INT8, INT32, TensorType, is_float
from ulna.ops import recurrent
from ulna.ops.contraction import Conv, FullyConnected, MatMul
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.movement import concat, expand_dims, reshape, squeeze, transposed
from ulna.ops.rearrange import split


def _is_expressible(context: NodeContext, channel_axis: int | None) -> bool:
    """Whether Arm NN supports the node's types.

    They must be all floats, or 8-bit integers with an int32 bias that has the accumulator's scale.
    """
    x, weights, *bias = context.inputs
    if not context.node.is_quantized:
        return is_float(x.dtype)
    input_q, weights_q, result = x.quantization, weights.quantization, context.result.quantization
    if (
        not (input_q and weights_q and result)
        or input_q.axis is not None
        or result.axis is not None
    ):
        return False
    if input_q.dtype != result.dtype or max(input_q.dtype.itemsize, weights_q.dtype.itemsize) > 1:
        return False
    symmetric = weights_q.dtype == INT8 and not np.any(weights_q.zero_point)
    if weights_q.axis is not None and not (weights_q.axis == channel_axis and symmetric):
        return False
    steps = np.multiply(weights_q.scale, input_q.scale)
    return all(
        q
        and (q.dtype, np.shape(q.scale)) == (INT32, steps.shape)
        and np.allclose(q.scale, steps, atol=0)
        for q in (value.quantization for value in bias)
    )


def _weighted(
    context: NodeContext, kind: str, x: Value, weights: Value, result: TensorType, **descriptor: Any
) -> Value:
    """A layer whose inputs are `x`, `weights` and the node's bias, if it has one."""
    bias = context.inputs[2:]
    return context.layer(kind, [x, weights, *bias], result, bias_enabled=bool(bias), **descriptor)


def _convolution(context: NodeContext) -> Value | None:
    op, (x, weights, *bias), result = context.op, context.inputs, context.result
    if not _is_expressible(context, 0):
        return None
    if x.rank == 3:
        return _in_two_dimensions(context)
    fields = {**geometry(op.strides, op.pads, op.dilations), "data_layout": "NHWC"}
    if x.rank == 4 and op.groups == 1:
        return _weighted(context, "Convolution2d", x, weights, result, **fields)
    if x.rank == 4 and weights.shape[-1] == 1:
        weights = transposed(weights, (3, 1, 2, 0))
        return _weighted(context, "DepthwiseConvolution2d", x, weights, result, **fields)
    if x.rank == 5 and op.groups == 1 and not context.node.is_quantized:
        weights, fields["data_layout"] = transposed(weights, (1, 2, 3, 4, 0)), "NDHWC"
        return _weighted(context, "Convolution3d", x, weights, result, **fields)
    if op.groups == 1 or context.node.is_quantized:
        return None
    cut = (split(x, op.groups, -1), *(split(v, op.groups, 0) for v in (weights, *bias)))
    single = dataclasses.replace(op, groups=1)
    return concat([single(*group) for group in zip(*cut, strict=True)], -1)


def _in_two_dimensions(context: NodeContext) -> Value:
    op, (x, weights, *bias) = context.op, context.inputs
    flat = type(op)((1, *op.strides), ((0, 0), *op.pads), (1, *op.dilations), op.groups)
    operands = expand_dims(x, 1), expand_dims(weights, 1), *bias
    return squeeze(flat(*operands, quantization=context.result.quantization), 1)


def fits_transpose_convolution(context: NodeContext) -> bool:
    """Whether a TransposeConvolution2d layer can express the node."""
    op = context.op
    plain = op.groups == 1 and op.dilations == (1, 1) and min(map(min, op.pads)) >= 0
    return plain and _is_expressible(context, None)


def _transpose_convolution(context: NodeContext) -> Value | None:
    """In every release, this layer has its weights and bias in its own table."""
    if not fits_transpose_convolution(context):
        return None
    op, (x, weights, *bias) = context.op, context.inputs
    tensors = dict(zip(("weights", "biases"), map(tensor_of, (weights, *bias)), strict=False))
    fields = {**geometry(op.strides, op.pads), "data_layout": "NHWC", "bias_enabled": bool(bias)}
    return context.layer("TransposeConvolution2d", [x], context.result, tensors, **fields)


def _fully_connected(context: NodeContext) -> Value | None:
    x, weights, *_ = context.inputs
    if x.dtype != weights.dtype or not _is_expressible(context, 0):
        return None
    rows = reshape(x, (-1, weights.shape[1]))
    result = context.result.with_shape((rows.shape[0], weights.shape[0]))
    fields = {"transpose_weight_matrix": True, "constant_weights": weights.data is not None}
    product = _weighted(context, "FullyConnected", rows, weights, result, **fields)
    return reshape(product, context.result.shape)


def _matmul(context: NodeContext) -> Value | None:
    a, b, *bias = context.inputs
    if b.rank == 2 and b.data is not None and (context.node.is_quantized or is_float(a.dtype)):
        weights = transposed(b, (1, 0))
        return FullyConnected()(a, weights, *bias, quantization=context.result.quantization)
    if not _is_expressible(context, None) or a.dtype != b.dtype or (bias and a.quantization):
        return None
    return sum(bias, context.layer("BatchMatMul", [a, b]))


def _lstm_parameters(context: NodeContext) -> dict[str, Value] | None:
    """An LSTM's tensors under Arm NN's names, if it has names for them all."""
    gates, named = context.op.by_role(context.inputs[3:])
    if "forget" not in gates or "lengths" in named or gates["candidate"].peephole:
        return None
    tensors: dict[Any, Value | None] = {"projection_weights": named.get("projection")}
    tensors["projection_bias"] = named.get("projection_bias")
    for ours, theirs in zip(recurrent.GATES, GATES, strict=True):
        if gate := gates.get(ours):
            if gate.recurrence.rank != 2:
                return None
            zeros = constant(np.zeros(int(gate.weights.shape[0]), gate.weights.dtype))
            # Arm NN reads the input gate's peephole from a file even if peepholes are not enabled.
            peephole = gate.peephole or (zeros if ours == "input" else None)
            filled = gate._replace(bias=gate.bias or zeros, peephole=peephole)
            tensors.update(zip(gate_fields(theirs), filled, strict=True))
    return {name: value for name, value in tensors.items() if value}


def _lstm(context: NodeContext) -> Sequence[Value] | None:
    """One layer for each step, since Arm NN's sequence layer does not fill in its last states."""
    op, (x, hidden, cell, *_), tensors = context.op, context.inputs, _lstm_parameters(context)
    numbers = {ACTIVATIONS[name]: number for number, name in CELL_ACTIVATIONS.items()}
    usual = (op.reverse, op.gate_clip, op.gate_activation) == (False, math.inf, recurrent.SIGMOID)
    one_activation = op.cell_activation == op.candidate_activation and op.cell_activation in numbers
    if not (tensors and usual and one_activation) or context.node.is_quantized:
        return None
    embedded = {
        "parameters": schema.LstmParameters(**{n: tensor_of(v) for n, v in tensors.items()})
    }
    coupled = "input_to_input_weights" not in tensors
    fields = {
        "activation_func": numbers[op.cell_activation],
        "clipping_thres_cell": 0 if op.cell_clip == math.inf else op.cell_clip,
        "clipping_thres_proj": 0 if op.projection_clip == math.inf else op.projection_clip,
        "cifg_enabled": coupled,
        "peephole_enabled": "cell_to_forget_weights" in tensors,
        "projection_enabled": "projection_weights" in tensors,
        "layer_norm_enabled": "forget_layer_norm_weights" in tensors,
    }
    scratch = cell.type.with_shape((cell.shape[0], cell.shape[1] * (3 if coupled else 4)))
    types, outputs = [scratch, hidden.type, cell.type, hidden.type], []
    for step in range(int(x.shape[0])):
        operands = [x[step], hidden, cell]
        _, hidden, cell, output = context.layer_results("Lstm", operands, types, embedded, **fields)
        outputs.append(output[None])
    return concat(outputs, 0), hidden, cell


TRANSLATIONS: dict[type[Op], Translation] = {
    Conv: _convolution,
    ConvTranspose: _transpose_convolution,
    FullyConnected: _fully_connected,
    MatMul: _matmul,
    recurrent.Lstm: _lstm,
}
