"""Products of bytes, on CPUs whose byte instruction saturates unless `routes` arranges them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.irbuilder.target import Dot, Isa
from ulna.backends.cpu.lowering.product import Product, span, stored
from ulna.backends.cpu.lowering.routes import COLUMNS, WINDOW, Steps, arrange, further_steps
from ulna.backends.cpu.lowering.tiled import (
    Contract,
    in_panels,
    panel_vectors,
    tile_rows,
    typical_size,
)
from ulna.ir.dims import product
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT32, Array
from ulna.ops.movement import reshape

_SAMPLED_WINDOWS = 64


class RoutedContract(Contract):
    """Each step's weights follow its routes, which are as many bytes as a vector of them.

    Steps take the run's whole windows in turn. A fourth operand, `[panel, tap, 1 + step]`, has how
    many further steps follow, and then where in the run each one's window begins.
    """


class Layout(NamedTuple):
    """`windows` is `[panel * tap, window, lane, input, column]`. The last has `rest` new inputs."""

    windows: Array
    starts: Array
    rest: int


def choose_routed_dot(p: Product, isa: Isa) -> tuple[Dot, Layout] | None:
    """The product by routes that is fastest for these weights, if any beats the usual one."""
    weights = stored(p.weights)
    if not isa.permuted_dots or weights is None or weights.itemsize > 1 or p.is_depthwise:
        return None
    is_shared = p.window or product(weights.shape[:-2]) == 1
    if not is_shared or p.total != INT32 or np.ptp(span(p.x, p.input_zero)) > 255:
        return None
    if int(p.run) < WINDOW or p.waits_for_weights:
        return None
    layout = _lay_out(p, weights.astype(np.int16) - p.weight_zero, isa.lanes(INT32))
    columns, taps = int(p.shape[-1]) // p.groups, int(p.depth // p.run)

    def cycles(dot: Dot, vectors: int, depth: float) -> float:
        panels = columns / isa.lanes(INT32) / vectors
        panels += 0.4 * (math.ceil(panels) - panels)
        return panels * tile_rows(isa, dot, vectors, p.pixels, round(depth))[0]

    usual, depth = isa.integer_dots[0], typical_size(p.depth)
    best, least = None, cycles(usual, panel_vectors(isa, usual, columns, p.pixels, depth), depth)
    windows = layout.windows.reshape(-1, *layout.windows.shape[2:])
    sample = windows[:: len(windows) // _SAMPLED_WINDOWS | 1]
    for dot in isa.permuted_dots:
        further = further_steps(sample, dot.depth) * len(layout.starts)
        steps = math.ceil(int(p.run) / dot.depth) + further
        if (cost := cycles(dot, COLUMNS, taps * steps * dot.depth)) < least:
            best, least = dot, cost
    return None if best is None else (best, layout)


def _lay_out(p: Product, weights: Array, lanes: int) -> Layout:
    run, panel = int(p.run), COLUMNS * lanes
    count, columns = math.ceil(run / WINDOW), int(p.shape[-1]) // p.groups
    rest = run - (count - 1) * WINDOW
    weights = weights.reshape(p.groups, columns, -1, run)
    shape = (p.groups, math.ceil(columns / panel) * panel, weights.shape[2], count * WINDOW)
    full = np.zeros(shape, np.int16)
    # The last window overlaps the one before.
    full[:, :columns, :, : run - rest] = weights[..., : run - rest]
    full[:, :columns, :, -rest:] = weights[..., -rest:]
    full = full.reshape(-1, COLUMNS, lanes, weights.shape[2], count, WINDOW)
    windows = np.stack([full[:, n].transpose(0, 2, 3, 1, 4) for n in range(COLUMNS)], -1)
    starts = np.minimum(np.arange(count) * WINDOW, run - WINDOW)
    return Layout(windows.reshape(-1, *windows.shape[2:]), starts, rest)


def routed_product(p: Product, dot: Dot, layout: Layout, bias: Value) -> Value:
    """`p` has unsigned inputs, and `layout` its weights."""
    lists, count, lanes = layout.windows.shape[:3]
    each, whole = WINDOW // dot.depth, int(p.run) // WINDOW
    steps = _arranged(layout, dot.depth)
    order = _regular_first(steps.windows, count, whole, each)
    owner, window = np.divmod(steps.windows[order], count)
    place, further = _ranks(owner), np.bincount(owner) - whole * each
    # Room for further steps comes in few sizes, so that more layers share their code.
    room = whole * each + (1 << int(further.max()).bit_length()) - 1
    starts = np.zeros((lists, room), np.int32)
    starts[owner, place] = layout.starts[window]
    plan = np.column_stack([further.astype(np.int32), starts[:, whole * each :]])
    packed = np.zeros((lists, room, 1 + COLUMNS, dot.depth // 4, lanes, 2), np.int16)
    for n, part in enumerate((steps.routes, *np.moveaxis(steps.weights, -1, 0))):
        # An instruction takes two neighbouring slots of each half.
        pairs = np.ascontiguousarray(part).view(np.int16).reshape(len(order), lanes, 2, -1)
        packed[owner, place, n] = pairs.transpose(0, 3, 1, 2)[order]
    taps, panel = int(p.depth // p.run), COLUMNS * lanes
    op = RoutedContract(*p.tiling(dot), p.groups, p.run, p.joins_row, panel)
    return op(
        p.padded,
        constant(packed.view(np.int8).reshape(-1, taps, room, panel + lanes, dot.depth)),
        in_panels(reshape(bias, (p.groups, -1)), 0, panel),
        constant(plan.reshape(-1, taps, plan.shape[1])),
    )


def _arranged(layout: Layout, depth: int) -> Steps:
    """The steps of all windows. A last one with few new inputs takes fewer than the others."""
    lists, count = layout.windows.shape[:2]
    numbers, parts = np.arange(lists * count).reshape(lists, count), []
    cut = count - (layout.rest <= WINDOW - depth)
    for chosen, inputs in ((slice(cut), WINDOW), (slice(cut, None), layout.rest)):
        if (windows := layout.windows[:, chosen]).size:
            steps = arrange(windows.reshape(-1, *windows.shape[2:]), depth, inputs)
            parts.append(steps._replace(windows=numbers[:, chosen].ravel()[steps.windows]))
    return Steps(*map(np.concatenate, zip(*parts, strict=True)))


def _regular_first(windows: Array, count: int, whole: int, each: int) -> Array:
    """The steps in order. Of every `count` windows, the `whole` ones' first `each` come first."""
    by_window = np.argsort(windows, kind="stable")
    is_further = windows % count >= whole
    is_further[by_window] |= _ranks(windows[by_window]) >= each
    return np.lexsort((windows, is_further, windows // count))


def _ranks(ordered: Array) -> Array:
    """For each element, how many equal ones come before it."""
    return np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
