"""The StableHLO operators that converters leave in a model where no other builtin fits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from ulna.errors import UnsupportedError
from ulna.formats.tflite import options as tables
from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.operators.common import stored
from ulna.formats.tflite.operators.movement import dilated, padded
from ulna.formats.tflite.operators.reduction import reduce_windows
from ulna.formats.tflite.registry import builtin
from ulna.ir.conditions import require
from ulna.ir.dims import Shape, product
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT64
from ulna.ops.elementwise import cast, maximum, minimum, where
from ulna.ops.indexing import Gather, Scatter
from ulna.ops.movement import broadcast_to, expand_dims, iota, move_axis, narrow, pad, reshape

_FUNCTIONS = {"ADD": "add", "MULTIPLY": "mul", "MAXIMUM": "max", "MINIMUM": "min"}
_FUNCTIONS |= {"MUL": "mul", "AND": "min", "OR": "max"}


def _function(context: OperatorContext, subgraph: int) -> str:
    """The binary function of a one-operator body. An empty body means "set": take the update."""
    file = context.scope.file
    names = [file.operator_name(operator)[0] for operator in file.subgraph(subgraph).operators]
    if not names:
        return "set"
    if len(names) > 1 or (name := names[0].removeprefix("STABLEHLO_")) not in _FUNCTIONS:
        raise UnsupportedError(f"its body must be one of {list(_FUNCTIONS)}, not {names}")
    return _FUNCTIONS[name]


def _pad_and_dilate(
    x: Value, value: Value, dilations: Sequence[int], low: Sequence[int], high: Sequence[int]
) -> Value:
    """`x` with `value` between and around its elements. A negative pad crops it."""
    require(len(dilations) == len(low) == len(high) == x.rank, "each axis needs its padding")
    require(min(dilations, default=1) > 0, "the padding between elements is negative")
    pads = list(zip(low, high, strict=True))
    x = padded(dilated(x, dilations, value), [(max(a, 0), max(b, 0)) for a, b in pads], value)
    for axis, (before, after) in enumerate(pads):
        x = narrow(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    return x


@builtin("STABLEHLO_PAD")
def pad_(context: OperatorContext, x: Value, value: Value) -> Value:
    options = context.options(tables.StablehloPadOptions)
    dilations = [gap + 1 for gap in options.interior_padding]
    return _pad_and_dilate(x, value, dilations, options.edge_padding_low, options.edge_padding_high)


@builtin("STABLEHLO_REDUCE_WINDOW")
def reduce_window(context: OperatorContext, x: Value, initial: Value) -> Value:
    options, ones = context.options(tables.StablehloReduceWindowOptions), (1,) * x.rank
    pads = options.padding or (0, 0) * x.rank
    x = _pad_and_dilate(x, initial, options.base_dilations or ones, pads[::2], pads[1::2])
    steps = options.window_strides or ones, options.window_dilations or ones
    function = _function(context, options.body_subgraph_index)
    return reduce_windows(function, x, initial, options.window_dimensions, *steps)


def _starts(
    indices: Value, vector_axis: int, windows: Sequence[int], axes: Sequence[int], rank: int
) -> list[Value]:
    """The windows' start indices: one tensor for each of the operand's `rank` axes.

    `indices` holds, along `vector_axis`, a start for each of `axes`. On other axes the start is 0.
    Axes of size 1 are inserted at `windows`, to broadcast against offsets within a window.
    """
    wide = cast(indices, INT64)
    vectors = wide[None] if vector_axis == indices.rank else move_axis(wide, vector_axis, 0)
    require(vectors.shape[0] == len(axes), f"an index needs {len(axes)} entries")
    require(len({*axes} & {*range(rank)}) == len(axes), f"{list(axes)} are not its axes")
    given = {axis: expand_dims(vectors[n], *windows) for n, axis in enumerate(axes)}
    return [given.get(axis) or constant(0, INT64) for axis in range(rank)]


def _window_indices(
    starts: Sequence[Value], shape: Shape, windows: Sequence[int], dropped: Sequence[int]
) -> list[Value]:
    """`starts` plus each element's offset in its window. The `dropped` axes have no offset."""
    kept = [axis for axis in range(len(starts)) if axis not in dropped]
    require(len(kept) == len(windows), f"a window needs {len(kept)} axes, not {len(windows)}")
    places = list(starts)
    for axis, window in zip(kept, windows, strict=True):
        places[axis] += iota(shape[window], INT64, len(shape) - 1 - window)
    return places


@builtin("STABLEHLO_GATHER")
def gather(context: OperatorContext, x: Value, indices: Value) -> Value:
    """The start indices are clamped so that each window fits inside `x`."""
    options = context.options(tables.StablehloGatherOptions)
    windows, dropped, sizes = options.offset_dims, options.collapsed_slice_dims, options.slice_sizes
    require(len(sizes) == x.rank and options.start_index_map, "it needs an index and a window")
    starts = _starts(indices, options.index_vector_dim, windows, options.start_index_map, x.rank)
    shape = list(starts[options.start_index_map[0]].shape)
    kept = (size for axis, size in enumerate(sizes) if axis not in dropped)
    for window, size in zip(windows, kept, strict=True):
        shape[window] = size
    starts = [
        minimum(maximum(start, 0), extent - size)
        for start, extent, size in zip(starts, x.shape, sizes, strict=True)
    ]
    return Gather()(x, *_window_indices(starts, tuple(shape), windows, dropped))


@builtin("STABLEHLO_SCATTER")
def scatter(context: OperatorContext, x: Value, indices: Value, updates: Value) -> Value:
    """Out-of-bounds updates go to an extra last element, which is then dropped."""
    options = context.options(tables.StablehloScatterOptions)
    windows, axes = options.update_window_dims, options.scatter_dims_to_operand_dims
    require(x.rank, "it needs an axis")
    starts = _starts(indices, options.index_vector_dim, windows, axes, x.rank)
    places = _window_indices(starts, updates.shape, windows, options.inserted_window_dims)
    inside = ((place >= 0) & (place < size) for place, size in zip(places, x.shape, strict=True))
    first, *others = (place * product(x.shape[n + 1 :]) for n, place in enumerate(places))
    flat = where(reduce(Value.__and__, inside), sum(others, first), x.type.size)
    op = Scatter(0, _function(context, options.update_computation_subgraph_index))
    spare = pad(reshape(stored(x), [x.type.size]), [(0, 1)])
    result = op(spare, stored(updates), broadcast_to(flat, updates.shape))
    return reshape(narrow(result, 0, 0, x.type.size), x.shape)
