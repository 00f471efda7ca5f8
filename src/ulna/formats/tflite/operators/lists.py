"""Recognizes an update of a tensor list, and makes it a scatter.

TensorFlow's converter writes `list[i] = item` as `concat([list[:i], item, list[i + 1:]])`. Those
slices have data-dependent shapes, which would force Python to run the loop around them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ulna.formats.tflite.operators.common import stored
from ulna.formats.tflite.scope import RowSlice
from ulna.ir.nodes import Value
from ulna.ops.elementwise import Binary
from ulna.ops.indexing import Scatter
from ulna.ops.known import known
from ulna.ops.movement import Reshape, reshape


def as_list_update(parts: Sequence[Value], row_slices: Mapping[Value, RowSlice]) -> Value | None:
    """The concatenation of `parts` as a scatter, or None if it is not a list update."""
    if len(parts) != 3 or parts[0] not in row_slices or parts[2] not in row_slices:
        return None
    (whole, first, index), (same, after, rest) = row_slices[parts[0]], row_slices[parts[2]]
    if whole is not same or (first, rest) != (0, -1):
        return None
    if not isinstance(index, Value) or not isinstance(after, Value):
        return None
    source, offset = _as_offset(index)
    fits = parts[1].type == whole.type.with_shape((1, *whole.shape[1:]))
    if not fits or _as_offset(after) != (source, offset + 1):
        return None
    return Scatter()(stored(whole), stored(parts[1]), reshape(index, [1]))


def _as_offset(index: Value) -> tuple[Value, Any]:
    """Split an index into `(base, offset)`, where `offset` is a constant added to `base`."""
    if reshaped := index.made_by(Reshape):
        return _as_offset(reshaped[1][0])
    made = index.made_by(Binary)
    if made and made[0].function == "add" and (added := known(made[1][1])) is not None:
        source, offset = _as_offset(made[1][0])
        return source, offset + added.item()
    return index, 0
