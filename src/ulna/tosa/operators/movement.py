"""Data layout, gather and scatter."""

from __future__ import annotations

from ulna.ir.conditions import require
from ulna.ir.dims import Expr
from ulna.ir.nodes import Value
from ulna.ir.types import INT32
from ulna.ops.indexing import Gather, Scatter
from ulna.ops.movement import Concat, Pad, Slice, Transpose, iota, reshape
from ulna.ops.rearrange import Reverse, Tile
from ulna.tosa.operators.call import Call, defines, numbers, require_rank


@defines("IDENTITY", "VARIABLE_READ", "VARIABLE_WRITE")
def _identity(call: Call, x: Value) -> Value:
    return x


@defines("CONCAT")
def _concat(call: Call, *parts: Value) -> Value:
    require(parts, "it needs an operand")
    return Concat(call.axis(parts[0]))(*parts)


@defines("PAD")
def _pad(call: Call, x: Value, padding: Value, filling: Value) -> Value:
    require(x.rank, "a scalar cannot be padded")
    pads = numbers(padding, "the padding", 2 * x.rank)
    pairs = tuple(zip(pads[::2], pads[1::2], strict=True))
    return Pad(pairs, *numbers(filling, "the filling", 1))(x)


@defines("RESHAPE")
def _reshape(call: Call, x: Value, shape: Value) -> Value:
    return reshape(x, numbers(shape, "the shape"))


@defines("REVERSE")
def _reverse(call: Call, x: Value) -> Value:
    return Reverse((call.axis(x),))(x)


@defines("SLICE")
def _slice(call: Call, x: Value, start: Value, size: Value) -> Value:
    require(x.rank, "a scalar cannot be sliced")
    starts, sizes = numbers(start, "the start", x.rank), numbers(size, "the size", x.rank)
    # On a dynamic axis, a size of -1 runs to the end.
    spans = tuple(
        extent - first if size == -1 and isinstance(extent, Expr) else size
        for first, size, extent in zip(starts, sizes, x.shape, strict=True)
    )
    require(all(isinstance(n, Expr) or n > 0 for n in spans), f"a size of {sizes} is not positive")
    return Slice(starts, spans, (1,) * x.rank)(x)


@defines("TILE")
def _tile(call: Call, x: Value, multiples: Value) -> Value:
    require(x.rank, "a scalar cannot be tiled")
    return Tile(numbers(multiples, "the multiples", x.rank))(x)


@defines("TRANSPOSE")
def _transpose(call: Call, x: Value) -> Value:
    require(x.rank, "a scalar cannot be transposed")
    return Transpose(tuple(call.attributes.perms))(x)


def _places(x: Value, indices: Value) -> tuple[Value, Value]:
    require_rank(3, x)
    require_rank(2, indices)
    require(x.shape[0] == indices.shape[0], "the values and the indices differ in batch")
    return iota(x.shape[0], INT32, 1), indices


@defines("GATHER")
def _gather(call: Call, x: Value, indices: Value) -> Value:
    places = _places(x, indices)
    return Gather()(reshape(x, x.shape[1:]), indices) if x.shape[0] == 1 else Gather()(x, *places)


@defines("SCATTER")
def _scatter(call: Call, x: Value, indices: Value, updates: Value) -> Value:
    return Scatter()(x, updates, *_places(x, indices))
