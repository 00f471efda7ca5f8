"""The attention operators that ONNX Runtime's transformer optimizer writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ulna.errors import UnsupportedError
from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.operators.attention import after_past, per_example, rotated
from ulna.formats.onnx.registry import MICROSOFT, operator
from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.dims import Dim
from ulna.ir.nodes import Value
from ulna.ir.types import INT32, INT64
from ulna.ops.attention import Attention, Rotate, heads_first, join_heads, window_mask
from ulna.ops.elementwise import cast, maximum, where
from ulna.ops.indexing import Scatter, take
from ulna.ops.movement import expand_dims, full, iota, move_axis, narrow, pad, reshape
from ulna.ops.normalization import RmsNormalize
from ulna.ops.rearrange import split, stack


def _refuse(node: OnnxNode, inputs: Mapping[int, str], flags: Sequence[str] = ()) -> None:
    used = [name for position, name in inputs.items() if node.optional(position) is not None]
    used += [name for name in flags if node.integer(name, 0) > 0]
    if used:
        raise UnsupportedError(f"{used[0]} is not supported")


def _attended(
    node: OnnxNode, query: Value, key: Value, value: Value, padding: Value | None, past: Dim
) -> Value:
    """Both `Attention` and `MultiHeadAttention` have their bias as input 5."""
    masks = [] if node.optional(5) is None else [node.input(5)]
    penalty = node.real("mask_filter_value", -10000)
    if padding is not None:
        masks.append(where(_unpadded(padding, query.shape[0], key.shape[2]), 0, penalty))
    if node.flag("unidirectional"):
        masks.append(window_mask(query.shape[2], key.shape[2], past, None, 0))
    return join_heads(Attention(node.real("scale", 0) or None)(query, key, value, *masks))


def _unpadded(padding: Value, batch: Dim, keys: Dim) -> Value:
    """Which keys count. `padding` is a mask, or each example's end, and then perhaps its start."""
    if padding.rank in (2, 3):
        return expand_dims(padding, *range(1, 5 - padding.rank)) > 0
    require(padding.rank == 1, "the mask must have one, two or three axes")
    places = iota(keys, INT32)
    seen = places < per_example(narrow(padding, 0, 0, batch))
    # Two symbols may stand for one size, and then only a run can tell the forms apart.
    if padding.shape[0] == batch or int(padding.shape[0]) != 2 * int(batch):
        return seen
    return seen & (places >= per_example(narrow(padding, 0, batch, batch)))


@operator("Attention", domain=MICROSOFT)
def _attention(node: OnnxNode) -> list[Value | None]:
    return self_attention(node, node.input(0) @ node.input(1))


def self_attention(node: OnnxNode, projected: Value) -> list[Value | None]:
    """`Attention`, from the product of its input and its weights on."""
    _refuse(node, {6: "past_sequence_length"}, ("do_rotary", "past_present_share_buffer"))
    node.ignore("rotary_embedding_dim")
    bias, past = node.optional(2), node.optional(4)
    sizes = node.integers("qkv_hidden_sizes", ())
    require(len(sizes) in (0, 3), "qkv_hidden_sizes needs three sizes")
    parts = split(projected if bias is None else projected + bias, sizes or 3, -1)
    query, key, value = (heads_first(part, node.integer("num_heads")) for part in parts)
    if past is not None:
        key, value = after_past(past[0], key), after_past(past[1], value)
    output = _attended(node, query, key, value, node.optional(3), key.shape[2] - query.shape[2])
    return [output, stack([key, value], 0) if node.wants(1) else None]


@operator("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(node: OnnxNode) -> list[Value]:
    _refuse(node, {8: "past_sequence_length", 9: "cache_indirection"})
    query, key, value = _projections(node)
    new_keys = key.shape[2]
    key, value = after_past(node.optional(6), key), after_past(node.optional(7), value)
    output = _attended(node, query, key, value, node.optional(4), key.shape[2] - new_keys)
    return [output, key, value]


def _projections(node: OnnxNode) -> list[Value]:
    """The query, the key and the value with their bias, heads first, however they are packed."""
    heads, bias = node.integer("num_heads"), node.optional(3)
    given = [x for x in map(node.optional, range(3)) if x is not None]
    parts: list[Value] = []
    for x in given:
        if x.rank == 5:
            parts += [move_axis(x[:, :, :, n], 2, 1) for n in range(int(x.shape[3]))]
        else:
            parts.append(x if x.rank == 4 else heads_first(x, heads))
    require(len(parts) == 3, "it needs a query, a key and a value")
    if bias is None:
        return parts
    biases = split(bias, [heads * part.shape[3] for part in parts], 0)
    # A key and a value that come with their heads first are a cache, and have their bias already.
    biased = 1 if given[-1].rank == 4 else 3
    sums = (x + reshape(b, (heads, 1, x.shape[3])) for x, b in zip(parts, biases, strict=True))
    return [*sums][:biased] + parts[biased:]


@operator("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(node: OnnxNode) -> list[Value]:
    unsupported = {11: "head_sink", 12: "k_scale", 13: "v_scale", 16: "query_seqlens"}
    _refuse(node, unsupported, ("smooth_softmax", "qk_output", "sliding_window_cache"))
    for name in ("k_quant_type", "v_quant_type"):
        node.choice(name, ["NONE"], "NONE")
    query, key, value = _grouped_projections(node)
    length, total = query.shape[2], node.size(6)
    ends = per_example(node.input(5)) + 1
    # A prompt that is padded on the right ends before its length, and has no past.
    past = maximum(ends - length, 0)
    places = past[..., 0] + iota(length, INT32)
    query, key = _positioned(node, [query, key], places)
    key, value = (_cached(node.optional(n), x, places, total) for n, x in ((3, key), (4, value)))
    window, causal = node.integer("local_window_size", -1), node.flag("causal", True)
    masks = [
        window_mask(length, total, past, window - 1 if window >= 0 else None, 0 if causal else None)
        & (iota(total, INT32) < ends),
        *([] if node.optional(10) is None else [narrow(node.input(10), -1, 0, total)]),
    ]
    op = Attention(node.real("scale", 0) or None, node.real("softcap", 0))
    output = op(query, narrow(key, 2, 0, total), narrow(value, 2, 0, total), *masks)
    return [join_heads(output), key, value]


def _grouped_projections(node: OnnxNode) -> list[Value]:
    counts = (node.integer("num_heads"), *[node.integer("kv_num_heads")] * 2)
    if node.optional(1) is None:
        parts = list(split(heads_first(node.input(0), sum(counts)), counts, 1))
    else:
        parts = [heads_first(node.input(n), count) for n, count in enumerate(counts)]
    for n, letter in enumerate("qk"):
        epsilon = node.real(f"{letter}_norm_epsilon", node.real("qk_norm_epsilon", 1e-6))
        if (weight := node.optional(14 + n)) is not None:
            parts[n] = RmsNormalize((3,), epsilon)(parts[n]) * weight
    return parts


def _positioned(node: OnnxNode, tensors: list[Value], places: Value) -> list[Value]:
    op = Rotate(node.flag("rotary_interleaved"))
    if not node.flag("do_rotary"):
        return tensors
    positions = places if node.optional(9) is None else node.input(9)[:, None]
    cos, sin = (take(node.input(n), positions, 0) for n in (7, 8))
    return [op(x, cos, sin) for x in tensors]


def _cached(past: Value | None, new: Value, places: Value, total: Dim) -> Value:
    """The cache, at least `total` long, with `new` at each example's own `places`."""
    batch, heads, _, size = new.shape
    past = full((batch, heads, 0, size), 0, new.dtype) if past is None else past
    require(past.rank == 4, "the past needs four axes")
    cache = pad(past, [(0, 0), (0, 0), (0, dims.maximum(total - past.shape[2], 0)), (0, 0)])
    return Scatter()(cache, new, iota(batch, INT32, 2), iota(heads, INT32, 1), places)


@operator("RotaryEmbedding", domain=MICROSOFT)
def _rotary_embedding(node: OnnxNode) -> Value:
    _refuse(node, {}, ["is_packed_batching"])
    node.ignore("scale")
    x, positions = node.input(0), cast(node.input(1), INT64)
    require(x.rank in (3, 4), "the input needs three axes, or four")
    if positions.rank < 2:
        positions = reshape(positions, (1, 1)) + iota(x.shape[-2])
    cos, sin = (take(node.input(n), positions, 0) for n in (2, 3))
    heads = node.integer("num_heads", 0)
    if x.rank == 3 and not heads:
        heads = int(x.shape[2]) // (2 * int(cos.shape[2]))
    return rotated(node, x, cos, sin, heads)
