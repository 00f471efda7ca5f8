"""Linear attention, and the causal convolution and the gates that such models use with it."""

from __future__ import annotations

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.operators.attention import append_to_past
from ulna.formats.onnx.registry import MICROSOFT, operator
from ulna.ir.conditions import require, require_equal
from ulna.ir.dims import product
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32
from ulna.ops.activations import Softplus, Swish
from ulna.ops.attention import (
    split_heads,
)
from ulna.ops.contraction import Conv
from ulna.ops.elementwise import cast, unary, widen
from ulna.ops.linear_attention import LinearAttention
from ulna.ops.movement import (
    broadcast_to,
    channels_first,
    channels_last,
    expand_dims,
    full,
    narrow,
    pad,
    reshape,
)
from ulna.ops.normalization import RmsNormalize


@operator("LinearAttention")
@operator("LinearAttention", domain=MICROSOFT)
def _linear_attention(node: OnnxNode) -> list[Value]:
    rule = node.choice("update_rule", ("linear", "gated", "delta", "gated_delta"), "gated_delta")
    node.ignore("chunk_size")
    key_heads, past, dtype = node.integer("kv_num_heads"), node.optional(3), node.input(0).dtype
    heads = node.integer("v_num_heads", 0) or key_heads
    node.only_default(state_window=0)
    if node.domain:
        # In com.microsoft, kv_num_heads counts the value heads, and there may be fewer key heads.
        query_width, key_width = (node.input(n).shape[-1] for n in (0, 1))
        key_heads = int(key_width * node.integer("q_num_heads") // query_width)
    query, key, value = (
        _repeated(split_heads(cast(node.input(n), FLOAT32), count), heads)
        for n, count in enumerate((node.integer("q_num_heads"), key_heads, heads))
    )
    batch, length, query_heads, size = query.shape
    require_equal(key.shape[3], size, "the query's and the key's heads must have one size")
    query = reshape(query, (batch, length, heads, query_heads // heads, size))
    scale = node.real("scale", 0) or 1 / unary("sqrt", full((), size, FLOAT32))
    gates = []
    if "gated" in rule:
        gates.append(split_heads(cast(node.input(4), FLOAT32), heads))
    if "delta" in rule:
        gates.append(cast(node.input(5), FLOAT32)[..., None])
    state = full((batch, heads, size, value.shape[3]), 0, dtype) if past is None else past
    op = LinearAttention("gated" in rule, "delta" in rule, node.wants(2))
    output, *states = op.apply([cast(state, FLOAT32), query, key, value, *gates]).outputs
    output = reshape(output * scale, (batch, length, query_heads * value.shape[3]))
    return [cast(output, dtype), *(cast(x, state.dtype) for x in states)]


def _repeated(x: Value, heads: int) -> Value:
    """Repeat the heads of `[batch, length, heads, size]` until there are `heads` of them."""
    batch, length, own, size = x.shape
    if own >= heads:
        return x
    copies = broadcast_to(expand_dims(x, 3), (batch, length, own, heads // own, size))
    return reshape(copies, (batch, length, heads, size))


@operator("CausalConvWithState", domain=MICROSOFT)
def _microsoft_causal_conv(node: OnnxNode) -> list[Value]:
    node.only_default(ndim=1, state_window=0)
    # ONNX Runtime implements these on CUDA only.
    node.only_default(state_length=0, state_channels_last=-1, state_update_capacity=0)
    node.only_default(input_channels=0, input_channel_offset=0)
    if not node.flag("channels_last"):
        return _causal_conv(node)

    def as_channels_first(x: Value | None) -> Value | None:
        return x and channels_first(reshape(x, (*x.shape[:2], product(x.shape[2:]))))

    x = node.input(0)
    items = [
        as_channels_first(x),
        node.input(1),
        node.optional(2),
        as_channels_first(node.optional(3)),
    ]
    results = map(channels_last, _causal_conv(node.with_items(items)))
    return [reshape(y, (*y.shape[:2], *x.shape[2:])) for y in results]


@operator("CausalConvWithState")
def _causal_conv(node: OnnxNode) -> list[Value]:
    x, weights, dilation = node.input(0), node.input(1), node.integer("dilation", 1)
    require(x.rank == weights.rank == 3, "the input and the weights need three axes")
    history, past, bias = (weights.shape[2] - 1) * dilation, node.optional(3), node.optional(2)
    samples = pad(x, [(0, 0), (0, 0), (history, 0)]) if past is None else append_to_past(past, x)
    require_equal(samples.shape[2], history + x.shape[2], "the state has another length")
    operands = [channels_last(samples), channels_last(weights), *([] if bias is None else [bias])]
    y = Conv((1,), ((0, 0),), (dilation,), int(weights.shape[0]))(*map(widen, operands))
    if node.choice("activation", ("none", "silu", "swish"), "none") != "none":
        y = Swish()(y)
    return [channels_first(cast(y, x.dtype)), narrow(samples, 2, x.shape[2], history)]


@operator("LinearAttentionGate", domain=MICROSOFT)
def _gates(node: OnnxNode) -> list[Value | None]:
    x, rate = node.input(0), node.optional(3)
    decay = Softplus()(cast(x, FLOAT32) + node.input(1)) * node.input(2)
    return [cast(decay, x.dtype), rate and unary("sigmoid", rate)]


@operator("GatedRMSNorm", domain=MICROSOFT)
def _gated_rms_norm(node: OnnxNode) -> Value:
    x, scale, gate = (widen(node.input(n)) for n in range(3))
    require(x.rank and scale.rank == 1, "it needs an axis, and a vector of scales")
    groups = reshape(x, (*x.shape[:-1], x.shape[-1] // scale.shape[0], scale.shape[0]))
    normal = RmsNormalize((x.rank,), node.real("epsilon", 1e-5))(groups) * scale
    gated = node.choice("activation", ("silu", "swish", "sigmoid"), "silu") != "sigmoid"
    activated_gate = Swish()(gate) if gated else unary("sigmoid", gate)
    return cast(reshape(normal, x.shape) * activated_gate, node.input(0).dtype)
