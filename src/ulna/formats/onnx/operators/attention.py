"""The standard's Attention and RotaryEmbedding, and TensorScatter, which updates a KV cache."""

from __future__ import annotations

import math

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir.conditions import require
from ulna.ir.dims import Dim
from ulna.ir.nodes import Operand, Value
from ulna.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64
from ulna.ops.attention import (
    Attention,
    RotaryEmbedding,
    WindowedAttention,
    heads_first,
    join_heads,
    split_heads,
    window_mask,
)
from ulna.ops.elementwise import cast, widen
from ulna.ops.indexing import Scatter, take
from ulna.ops.movement import (
    check_axis,
    concat,
    expand_dims,
    iota,
    narrow,
    pad,
    reshape,
)


def per_batch_item(numbers: Value) -> Value:
    """One integer for each batch item, shaped to broadcast over `[batch, heads, queries, keys]`."""
    return reshape(cast(numbers, INT32), (numbers.type.size, 1, 1, 1))


def append_to_past(past: Value | None, new: Value) -> Value:
    """Append new keys or values to the past ones, along the sequence axis."""
    return new if past is None else concat([past, new], 2)


@operator("Attention")
def _attention(node: OnnxNode) -> list[Value | None]:
    packed = node.input(0).rank == 3
    query, key, value = map(node.input, range(3))
    node.ignore("q_num_heads", "kv_num_heads")
    if packed:
        query = heads_first(query, node.integer("q_num_heads"))
        key, value = (heads_first(x, node.integer("kv_num_heads")) for x in (key, value))
    require(query.rank == key.rank == value.rank == 4, "the inputs need three axes, or four")
    new_keys, dtype = key.shape[2], query.dtype
    key, value = append_to_past(node.optional(4), key), append_to_past(node.optional(5), value)
    masks = _masks(node, query.shape[2], key.shape[2], key.shape[2] - new_keys)
    op = Attention(node.real("scale", None), node.real("softcap", 0))
    wide = [query, key]
    if node.dtype("softmax_precision", FLOAT32) == FLOAT64:
        wide = [cast(x, FLOAT64) for x in wide]
    if (lengths := node.optional(6)) is None:
        output = cast(op(*wide, value, *masks), dtype)
    else:
        # The keys are a cache of fixed capacity, of which only the part in use is read.
        counts, given = per_batch_item(lengths), masks[: node.optional(3) is not None]
        windowed = WindowedAttention(op.scale, op.softcap, *_reaches(node))
        output = cast(windowed(*wide, value, counts - query.shape[2], counts, *given), dtype)
    stage = node.integer("qk_matmul_output_mode", 0)
    require(0 <= stage <= 3, f"qk_matmul_output_mode is {stage}, not 0 to 3")
    inner = None
    if node.wants(3):
        stages = (op.products, op.scores, op.scores, op.weights)
        inner = cast(stages[stage](*wide, *(masks if stage > 1 else ())), dtype)
    return [join_heads(output) if packed else output, key, value, inner]


def _masks(node: OnnxNode, queries: Dim, keys: Dim, past: Dim) -> list[Value]:
    masks: list[Value] = []
    offset: Operand = past
    if (given := node.optional(3)) is not None:
        require(given.rank, "the mask needs an axis")
        given = given if given.dtype == BOOL else cast(given, widen(node.input(0)).dtype)
        pads = [*[(0, 0)] * (given.rank - 1), (0, keys - given.shape[-1])]
        masks.append(pad(given, pads, False if given.dtype == BOOL else -math.inf))
    if (lengths := node.optional(6)) is not None:
        masks.append(iota(keys, INT32) < per_batch_item(lengths))
        offset = per_batch_item(lengths) - queries
    if (reaches := _reaches(node)) != (None, None):
        masks.append(window_mask(queries, keys, offset, *reaches))
    return masks


def _reaches(node: OnnxNode) -> tuple[int | None, int | None]:
    """How far before and after its own position a query sees."""
    sizes = (node.integer(f"{side}_window_size", -1) for side in ("left", "right"))
    before, after = (None if size < 0 else size for size in sizes)
    return before, 0 if node.flag("is_causal") else after


def rotated(node: OnnxNode, x: Value, cos: Value, sin: Value, heads: int) -> Value:
    """Apply a rotary embedding, whose `cos` and `sin` are `[batch, length, pairs]`.

    `x` is `[batch, heads, length, size]` or `[batch, length, heads * size]`.
    """
    require(cos.rank == sin.rank == 3, "the angles must be [batch, length, pairs]")
    apart = split_heads(x, heads) if x.rank == 3 else x
    require(apart.rank == 4, "the input needs three axes, or four")
    pairs = (node.integer("rotary_embedding_dim", 0) or apart.shape[-1]) // 2
    angles = (expand_dims(narrow(a, 2, 0, pairs), 2 if x.rank == 3 else 1) for a in (cos, sin))
    return reshape(RotaryEmbedding(node.flag("interleaved"))(apart, *angles), x.shape)


@operator("RotaryEmbedding")
def _rotary_embedding(node: OnnxNode) -> Value:
    cos, sin, positions = node.input(1), node.input(2), node.optional(3)
    if positions is not None:
        cos, sin = take(cos, positions, 0), take(sin, positions, 0)
    return rotated(node, node.input(0), cos, sin, node.integer("num_heads", 0))


@operator("TensorScatter")
def _tensor_scatter(node: OnnxNode) -> Value:
    cache, update, starts = node.input(0), node.input(1), node.optional(2)
    axis = check_axis(node.integer("axis", -2), cache.rank)
    require(axis and update.rank == cache.rank, "the ranks differ, or the axis is the batch")
    *leading, places = (iota(update.shape[n], INT64, axis - n) for n in range(axis + 1))
    if starts is not None:
        places += reshape(cast(starts, INT64), leading[0].shape)
    if node.choice("mode", ("linear", "circular"), "linear") == "circular":
        places %= cache.shape[axis]
    return Scatter()(cache, update, *leading, places)
