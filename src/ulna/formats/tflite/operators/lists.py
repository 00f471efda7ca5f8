"""The converter writes `list[i] = item` as `concat([list[:i], item, list[i + 1:]])`.

As written, that has two sizes that come from data, and a loop round it could not be compiled whole.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ulna.formats.tflite.operators.common import stored
from ulna.ir.nodes import Value
from ulna.ops.elementwise import Binary
from ulna.ops.indexing import Scatter
from ulna.ops.known import known
from ulna.ops.movement import Reshape, reshape


def with_element_set(
    parts: Sequence[Value], spans: Mapping[Value, tuple[Value, Any, Any]]
) -> Value | None:
    """The concatenation of `parts` as a scatter, if it is that. `spans` are those of a `Scope`."""
    if len(parts) != 3 or parts[0] not in spans or parts[2] not in spans:
        return None
    (whole, first, index), (same, after, rest) = spans[parts[0]], spans[parts[2]]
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
    """One integer, as an earlier value and a number that is added to it."""
    if reshaped := index.made_by(Reshape):
        return _as_offset(reshaped[1][0])
    made = index.made_by(Binary)
    if made and made[0].function == "add" and (added := known(made[1][1])) is not None:
        source, offset = _as_offset(made[1][0])
        return source, offset + added.item()
    return index, 0
