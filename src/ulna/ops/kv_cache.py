"""KV caches: attending to one of fixed capacity, and carrying one over to the next step."""

from __future__ import annotations

import numpy as np

from ulna.ir.conditions import require, require_at_most
from ulna.ir.dims import Dim
from ulna.ir.nodes import Op, Value
from ulna.ir.types import INT32, Array, DType
from ulna.ops.attention import WindowedAttention, require_per_batch_item
from ulna.ops.elementwise import cast, where
from ulna.ops.indexing import Scatter
from ulna.ops.movement import broadcast_to, iota, move_axis, pad, replaced, reshape


class CachedAttention(Op):
    """Write new keys and values into their caches, and attend causally to what those then hold.

    `query`, `key` and `value` are `[length, heads, size]`, for the tokens from the int32 scalar
    `position` on. The caches are as `empty_caches` makes them; what they hold past these tokens is
    ignored. With a `window`, a token sees only that many tokens, itself included. `scale` and
    `softcap` are as in `Attention`. The results are the attended values, and the two caches.

    With 16-bit caches, the other operands of the products may be rounded to as few bits.
    """

    scale: float | None = None
    softcap: float = 0.0
    window: int | None = None

    def decompose(
        self, query: Value, key: Value, value: Value, keys: Value, values: Value, position: Value
    ) -> tuple[Value, Value, Value]:
        require(query.rank == key.rank == value.rank == 3, "the tokens' operands need three axes")
        require(keys.rank == values.rank == 3, "the caches need three axes")
        require((position.rank, position.dtype) == (0, INT32), "the position is an int32 scalar")
        length = query.shape[0]
        slots = iota(length, INT32) + position
        keys, values = (
            Scatter(1)(cache, cast(move_axis(new, 0, 1), cache.dtype), slots)
            for cache, new in ((keys, key), (values, value))
        )
        offset = reshape(position, (1, 1, 1, 1))
        before = None if self.window is None else self.window - 1
        attended = WindowedAttention(
            self.scale, self.softcap, before, 0, keys.dtype != query.dtype
        )(move_axis(query, 0, 1)[None], keys[None], values[None], offset, offset + length)
        return move_axis(attended[0], 0, 1), keys, values


class CarryCache(Op):
    """The rows of a KV cache that are in use, in a cache with room for `capacity` rows.

    The operands are the cache, `[batch, heads, rows, size]`, and `counts` of the rows in use, as in
    `WindowedAttention`. The other rows become zeros, unless the cache is updated in place, which
    leaves them as they are.
    """

    capacity: Dim
    copies_elements = True

    def decompose(self, past: Value, counts: Value) -> Value:
        require(past.rank == 4, "the cache needs four axes")
        require_per_batch_item(counts)
        rows = past.shape[2]
        require_at_most(rows, self.capacity, "a cache cannot shrink")
        in_use = broadcast_to(where(iota(rows, INT32, 1) < counts, past, 0), past.shape)
        padded = pad(in_use, [(0, 0), (0, 0), (0, self.capacity - rows), (0, 0)])
        return reshape(padded, replaced(past.shape, 2, self.capacity))


def empty_caches(capacity: int, heads: int, size: int, dtype: DType) -> tuple[Array, Array]:
    """The initial key cache and value cache for `CachedAttention`, with room for `capacity`."""
    zeros = np.broadcast_to(np.zeros((), dtype), (heads, capacity, size))
    return zeros, zeros
