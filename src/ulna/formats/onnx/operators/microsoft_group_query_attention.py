"""GroupQueryAttention, with plain, quantized and sliding-window KV caches."""

from __future__ import annotations

from typing import NamedTuple

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.operators.attention import per_batch_item
from ulna.formats.onnx.registry import MICROSOFT, operator
from ulna.ir import dims
from ulna.ir.conditions import require, require_at_most
from ulna.ir.dims import Dim
from ulna.ir.nodes import Value
from ulna.ir.types import FLOAT32, INT8, INT32, INT64, UINT8
from ulna.ops.attention import (
    Attention,
    RotaryEmbedding,
    WindowedAttention,
    grouped_matmul,
    heads_first,
    join_heads,
)
from ulna.ops.elementwise import Clamp, as_value, cast, equal, maximum, minimum, unary, where
from ulna.ops.indexing import Gather, Scatter, take
from ulna.ops.kv_cache import CarryCache
from ulna.ops.movement import concat, full, iota, move_axis, narrow, pad, reshape
from ulna.ops.normalization import RmsNormalize
from ulna.ops.packing import Pack, Unpack
from ulna.ops.rearrange import split


class _TokenCounts(NamedTuple):
    """Each batch item's token count before and after this step, and the largest count after."""

    before: Value
    after: Value
    longest: Dim


class _KvCache(NamedTuple):
    """The keys or the values of a KV cache.

    `present` is the node's output. `rows` are what this step attends to, and `positions` are their
    token positions. A row with no token has a position of `_TokenCounts.after` or more. If the rows
    are `in_order`, each is at its own position, and one with no token may hold anything.
    """

    present: Value
    rows: Value
    positions: Value
    in_order: bool = False


@operator("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(node: OnnxNode) -> list[Value | None]:
    query, key, value = _projections(node)
    length, ends = query.shape[2], per_batch_item(node.input(5)) + 1
    # A right-padded prompt has fewer tokens than `length`, and no past.
    counts = minimum(ends, length) if node.optional(16) is None else per_batch_item(node.input(16))
    tokens_seen = _TokenCounts(ends - counts, ends, node.size(6))
    token_positions = tokens_seen.before + iota(length, INT32, 1)
    if node.optional(16) is not None:
        token_positions = minimum(token_positions, ends - 1)
    positions = _rotary_positions(node, token_positions[..., 0], tokens_seen)
    query, key = (_with_rotary_embedding(node, x, positions) for x in (query, key))
    keys, values = _cache(node, 0, key, tokens_seen), _cache(node, 1, value, tokens_seen)
    masks = _masks(node, token_positions, keys.positions, tokens_seen)
    op = Attention(node.real("scale", 0) or None, node.real("softcap", 0))
    sinks, stage = node.optional(11), node.integer("qk_output", 0)
    if node.integer("smooth_softmax", 0) > 0:
        sinks = sinks or full((), 0, FLOAT32)
    if keys.in_order and sinks is None and stage == 0 and node.optional(16) is None:
        window = node.integer("local_window_size", -1)
        reach = window - 1 if window >= 0 else None, 0 if node.flag("causal", True) else None
        output = WindowedAttention(op.scale, op.softcap, *reach)(
            query, keys.rows, values.rows, tokens_seen.before, tokens_seen.after, *masks[1:]
        )
        return [join_heads(output), keys.present, values.present, None]
    keys, values = (_without_stale_rows(cache, tokens_seen) for cache in (keys, values))
    if sinks is None:
        weights = op.weights(query, keys.rows, *masks) if stage == 2 else None
        output = op(query, keys.rows, values.rows, *masks)
    else:
        weights = op.weights_with_sinks(sinks, query, keys.rows, *masks)
        output = cast(grouped_matmul(weights, cast(values.rows, weights.dtype)), query.dtype)
    if stage == 1:
        weights = where(masks[0], op.scores(query, keys.rows, *masks[1:]), 0)
    return [
        join_heads(output),
        keys.present,
        values.present,
        weights and cast(weights, query.dtype),
    ]


def _without_stale_rows(cache: _KvCache, tokens_seen: _TokenCounts) -> _KvCache:
    """A caller's buffer may hold NaN beyond its tokens, which no mask would hide."""
    if not cache.in_order:
        return cache
    return cache._replace(rows=where(cache.positions[:, None] < tokens_seen.after, cache.rows, 0))


def _projections(node: OnnxNode) -> list[Value]:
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


def _rotary_positions(node: OnnxNode, token_positions: Value, tokens_seen: _TokenCounts) -> Value:
    """Each token's position, as `[batch, 1, length]`. position_ids overrides the default.

    On a first prompt ONNX Runtime reads only the very first id, and counts up from it.
    """
    if (ids := node.optional(9)) is None:
        return token_positions
    length = token_positions.shape[2]
    is_first_prompt = equal(as_value(tokens_seen.longest - length, INT64), 0)
    counted = cast(ids[0, 0], INT64) + iota(length)
    return where(is_first_prompt, counted, cast(narrow(ids, 1, 0, length), INT64))[:, None]


def _with_rotary_embedding(node: OnnxNode, x: Value, positions: Value) -> Value:
    op = RotaryEmbedding(node.flag("rotary_interleaved"))
    if not node.flag("do_rotary") or x.shape[2] == 0:
        return x
    return op(x, *(take(node.input(n), positions, 0) for n in (7, 8)))


def _masks(node: OnnxNode, queries: Value, keys: Value, tokens_seen: _TokenCounts) -> list[Value]:
    """The boolean mask and, if there is one, the bias. `queries` and `keys` are token positions."""
    seen = keys < tokens_seen.after
    if node.flag("causal", True):
        seen &= keys <= queries
    if (window := node.integer("local_window_size", -1)) >= 0:
        seen &= keys > queries - window
    if (bias := node.optional(10)) is None:
        return [seen]
    if keys.rank == 1:
        return [seen, narrow(bias, -1, 0, tokens_seen.longest)]
    leading = (iota(size, INT32, 3 - n) for n, size in enumerate(bias.shape[:3]))
    return [seen, Gather()(bias, *leading, minimum(keys, tokens_seen.after - 1))]


def _cache(node: OnnxNode, side: int, new: Value, tokens_seen: _TokenCounts) -> _KvCache:
    """Append `new` to the key cache (`side` 0) or the value cache (1). `rows` are dequantized."""
    granularity = node.choice(
        f"{'kv'[side]}_quant_type", ("NONE", "PER_TENSOR", "PER_CHANNEL"), "NONE"
    )
    past, bits = node.optional(3 + side), node.integer("kv_cache_bit_width", 0)
    if granularity == "NONE":
        return _append(node, past, new, tokens_seen)
    require(bits in (4, 8), f"a quantized cache has 4 or 8 bits, not {bits}")
    _, heads, _, size = new.shape
    scale = reshape(node.input(12 + side), () if granularity == "PER_TENSOR" else (heads, 1, size))
    middle = 2 ** (bits - 1)
    steps = Clamp(-middle, middle - 1)(unary("round", cast(new, FLOAT32) * (1 / scale)))
    codes = cast(steps, INT8) if bits == 8 else Pack(16, 1)(cast(steps + middle, UINT8))
    cache = _append(node, past, codes, tokens_seen)
    steps = cast(cache.rows if bits == 8 else Unpack(16, 1, size)(cache.rows), FLOAT32)
    return cache._replace(rows=(steps if bits == 8 else steps - middle) * scale)


def _append(node: OnnxNode, past: Value | None, new: Value, tokens_seen: _TokenCounts) -> _KvCache:
    """Append `new`, already in the cache's storage type, to `past`."""
    batch, heads, length, size = new.shape
    past = full((batch, heads, 0, size), 0, new.dtype) if past is None else past
    require(past.rank == 4, "the past needs four axes")
    # Exporters declare the head size as dynamic, though only one value is valid.
    past = reshape(past, (batch, heads, past.shape[2], size))
    if node.flag("sliding_window_cache"):
        window = node.integer("local_window_size")
        require(window > 0, "a sliding cache needs a window")
        require_at_most(window, past.shape[2], "the cache must hold the window")
        return _append_with_eviction(past, new, tokens_seen, window)
    longest = tokens_seen.longest
    capacity = dims.maximum(longest, past.shape[2])
    if length != 0:
        present = CarryCache(capacity)(past, tokens_seen.before)
    else:
        present = pad(past, [(0, 0), (0, 0), (0, capacity - past.shape[2]), (0, 0)])
    if node.optional(16) is not None:
        present = _append_with_eviction(present, new, tokens_seen, present.shape[2]).present
    elif length != 0:
        token_positions = tokens_seen.before[..., 0] + iota(length, INT32)
        present = Scatter()(
            present, new, iota(batch, INT32, 2), iota(heads, INT32, 1), token_positions
        )
    return _KvCache(present, narrow(present, 2, 0, longest), iota(longest, INT32), True)


def _append_with_eviction(
    past: Value, new: Value, tokens_seen: _TokenCounts, window: Dim
) -> _KvCache:
    """Append to a cache of fixed capacity.

    When it overflows, it evicts the oldest tokens in one batch, so that a `window` of tokens
    remains.
    """
    batch, heads, capacity, _ = past.shape
    before, after, period = tokens_seen.before, tokens_seen.after, capacity - window + 1
    dropped, dropping = (
        (maximum(tokens - capacity, 0) + (period - 1)) // period * period
        for tokens in (before, after)
    )
    old, wanted = iota(capacity, INT32) + dropped, iota(capacity, INT32) + dropping
    positions = concat([where(old < before, old, after), before + iota(new.shape[2], INT32)], 3)
    # A caller's buffer may hold NaN beyond its tokens, which no mask would hide.
    rows = concat([where(move_axis(old < before, 3, 2), past, 0), new], 2)
    sources = where(wanted < before, wanted - dropped, wanted - before + capacity)
    sources = where(wanted < after, sources, iota(capacity, INT32))[:, :, 0]
    present = Gather()(rows, iota(batch, INT32, 2), iota(heads, INT32, 1), sources)
    return _KvCache(present, rows, positions)
