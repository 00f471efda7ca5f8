"""The attention operators that ONNX Runtime's transformer optimizer writes."""

from __future__ import annotations

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.operators.attention import append_to_past, per_batch_item, rotated
from ulna.formats.onnx.registry import MICROSOFT, operator
from ulna.ir.conditions import require
from ulna.ir.dims import Dim
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT32, INT64
from ulna.ops.attention import Attention, heads_first, join_heads, window_mask
from ulna.ops.elementwise import Clamp, as_value, cast, equal, where, widen
from ulna.ops.indexing import Gather, Scatter, take
from ulna.ops.movement import expand_dims, iota, move_axis, narrow, reshape
from ulna.ops.rearrange import split, stack


def _attend(
    node: OnnxNode, query: Value, key: Value, value: Value, padding: Value | None, past: Dim
) -> tuple[Value, Value | None]:
    """Attention's output, and the scores before softmax if the node asks for output 3.

    `padding` is the key padding mask, and `past` the number of cached keys. Input 5 is an additive
    bias on the scores.
    """
    masks = [] if node.optional(5) is None else [node.input(5)]
    penalty = node.real("mask_filter_value", -10000)
    if padding is not None:
        masks.append(where(_padding_mask(padding, query.shape[0], key.shape[2]), 0, penalty))
    if node.flag("unidirectional"):
        masks.append(_causal_mask(query.shape[2], key.shape[2], past))
    op = Attention(node.real("scale", 0) or None)
    scores = None
    if node.wants(3):
        from ml_dtypes import finfo  # Slow to import, and seldom needed.

        # ONNX Runtime writes the lowest finite number where the causal mask hides a key.
        lowest = float(finfo(query.dtype).min)  # type: ignore[no-untyped-call]
        scores = cast(Clamp(lowest)(op.scores(query, key, *masks)), query.dtype)
    return join_heads(op(query, key, value, *masks)), scores


def _causal_mask(queries: Dim, keys: Dim, past: Dim) -> Value:
    """Which keys each query sees under `unidirectional`.

    As in ONNX Runtime, the last query sees every key, even if new keys outnumber the queries.
    """
    seen = window_mask(queries, keys, past, None, 0)
    return seen if keys == past + queries else seen | (iota(queries, INT32, 1) >= queries - 1)


def _update_cache(past: Value, new: Value, length: Dim | None) -> tuple[Value, Value]:
    """The updated KV cache, and the rows of it that hold tokens.

    With a `length`, `past` is a buffer of fixed capacity that holds that many tokens so far.
    """
    if length is None:
        return (present := append_to_past(past, new)), present
    batch, heads, count, _ = new.shape
    rows = iota(batch, INT32, 2), iota(heads, INT32, 1), iota(count, INT32) + length
    present = Scatter()(past, new, *rows)
    return present, narrow(present, 2, 0, length + count)


def _gather_beams(rows: Value, beams: Value, past: Dim) -> Value:
    """Read each past token from the beam that `beams`, `[batch, beam, capacity]`, names for it.

    ONNX Runtime does this only in a step that adds one token.
    """
    require(beams.rank == 3, "cache_indirection needs three axes")
    batch, heads, total, _ = rows.shape
    own, tokens = iota(batch, INT32, 2), iota(total, INT32)
    named = reshape(narrow(cast(beams, INT32), 2, 0, total), (batch, 1, total))
    is_followed = (tokens < past) & equal(as_value(total - past, INT32), 1)
    sources = where(is_followed, own - own % beams.shape[1] + named, own)
    return Gather()(rows, sources, iota(heads, INT32, 1), tokens)


def _padding_mask(padding: Value, batch: Dim, keys: Dim) -> Value:
    """Which keys are not padding.

    `padding` is a 0/1 mask, or a vector with each batch item's end position, optionally followed by
    each one's start position.
    """
    if padding.rank in (2, 3):
        return expand_dims(padding, *range(1, 5 - padding.rank)) > 0
    require(padding.rank == 1, "the mask must have one, two or three axes")
    places = iota(keys, INT32)
    seen = places < per_batch_item(narrow(padding, 0, 0, batch))
    # If the two sizes are different symbols, `int` defers this node to run time, where the length
    # of the vector shows whether it has start positions.
    if padding.shape[0] == batch or int(padding.shape[0]) != 2 * int(batch):
        return seen
    return seen & (places >= per_batch_item(narrow(padding, 0, batch, batch)))


@operator("Attention", domain=MICROSOFT)
def _attention(node: OnnxNode) -> list[Value | None]:
    return self_attention(node, node.input(0) @ node.input(1))


def self_attention(node: OnnxNode, projected: Value) -> list[Value | None]:
    """The rest of `Attention`, given `projected`, the product of its input and weights."""
    node.only_default(do_rotary=0)
    node.ignore("rotary_embedding_dim")  # It matters only with do_rotary.
    shares_buffer = node.flag("past_present_share_buffer")
    bias, past = node.optional(2), node.optional(4)
    sizes = node.integers("qkv_hidden_sizes", ())
    require(len(sizes) in (0, 3), "qkv_hidden_sizes needs three sizes")
    parts = split(projected if bias is None else projected + bias, sizes or 3, -1)
    query, key, value = (heads_first(part, node.integer("num_heads")) for part in parts)
    present = [key, value]
    if past is not None:
        length = node.size(6) if shares_buffer else None
        present[0], key = _update_cache(past[0], key, length)
        present[1], value = _update_cache(past[1], value, length)
    output, _ = _attend(node, query, key, value, node.optional(3), key.shape[2] - query.shape[2])
    return [output, stack(present, 0) if node.wants(1) else None]


@operator("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(node: OnnxNode) -> list[Value | None]:
    query, key, value = _projections(node)
    new_keys, present = key.shape[2], [key, value]
    if node.optional(6) is not None:
        length = None if node.optional(8) is None else node.size(8)
        present[0], key = _update_cache(node.input(6), key, length)
        present[1], value = _update_cache(node.input(7), value, length)
        if length is not None and (beams := node.optional(9)) is not None:
            key, value = (_gather_beams(rows, beams, length) for rows in (key, value))
    output, scores = _attend(node, query, key, value, node.optional(4), key.shape[2] - new_keys)
    return [output, *present, scores]


def _projections(node: OnnxNode) -> list[Value]:
    """The query, key and value, with their bias added, as `[batch, heads, length, size]`.

    The node may have them separate, or packed as QKV or as KV.
    """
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
    # A 4-D key and value come from a KV cache, so their bias has already been added.
    biased = 1 if given[-1].rank == 4 else 3
    sums = (x + reshape(b, (heads, 1, x.shape[3])) for x, b in zip(parts, biases, strict=True))
    return [*sums][:biased] + parts[biased:]


@operator("RotaryEmbedding", domain=MICROSOFT)
def _rotary_embedding(node: OnnxNode) -> Value:
    node.ignore("scale")  # ONNX Runtime's kernels ignore it too.
    x, positions = node.input(0), cast(node.input(1), INT64)
    require(x.rank in (3, 4), "the input needs three axes, or four")
    if positions.rank < 2:
        positions = reshape(positions, (1, 1)) + iota(x.shape[-2])
    tables = node.input(2), node.input(3)
    return _apply_rotation(node, *(take(_angles(node, table), positions, 0) for table in tables))


def _angles(node: OnnxNode, table: Value) -> Value:
    """ONNX Runtime reads a table as rows of rotary_embedding_dim / 2, even if its own are wider."""
    require(table.rank == 2, "the cosines and the sines need two axes")
    pairs = node.integer("rotary_embedding_dim", 0) // 2
    if not pairs or pairs == table.shape[1]:
        return table
    rows = table.shape[0]
    return reshape(narrow(reshape(table, [-1]), 0, 0, rows * pairs), (rows, pairs))


@operator("MRotaryEmbedding", domain=MICROSOFT)
def _multimodal_rotary_embedding(node: OnnxNode) -> Value:
    """A token has three positions: time, row and column. Each angle uses one."""
    sections, positions = node.integers("mrope_section"), node.input(1)
    require(len(sections) == positions.rank == 3, "it needs three sections and three positions")
    pairs = iota(sum(sections), INT32)
    if node.flag("mrope_layout"):
        followed = where(pairs < 3 * take(constant(sections, INT32), pairs % 3, 0), pairs % 3, 0)
    else:
        followed = cast(pairs >= sections[0], INT32) + cast(pairs >= sum(sections[:2]), INT32)
    rows, scale = take(move_axis(positions, 0, 2), followed, 2), node.real("scale", 1)
    return _apply_rotation(
        node, *(widen(Gather()(node.input(n), rows, pairs)) * scale for n in (2, 3))
    )


def _apply_rotation(node: OnnxNode, cos: Value, sin: Value) -> Value:
    node.ignore("is_packed_batching")  # It only turns off a check of the sequence length.
    x, heads = node.input(0), node.integer("num_heads", 0)
    if x.rank == 3 and not heads:
        heads = int(x.shape[2]) // (2 * int(cos.shape[2]))
    return rotated(node, x, cos, sin, heads)
