"""The order of the passes, and the rewrites that each one uses."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial

from ulna.ir.graph import Graph
from ulna.ir.nodes import Node
from ulna.ir.rewrite import detach
from ulna.ops.blocks import DecodeBlocks
from ulna.ops.movement import Transpose
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Convert
from ulna.options import Options
from ulna.passes.bodies import bind_constants, operators_in, take_constant_branch
from ulna.passes.cheapen_arithmetic import divide_as_multiply, power_as_product
from ulna.passes.decompose import decompose
from ulna.passes.dilate_convolutions import crop_padding, dilate_convolution
from ulna.passes.drop_broadcasts import drop_broadcasts
from ulna.passes.drop_identities import (
    drop_decided_select,
    drop_neutral_operand,
    drop_neutral_parameters,
    drop_same_type,
)
from ulna.passes.fold_affine import (
    fold_input_scale,
    fold_into_weights,
    open_batch_norm,
    scale_an_operand,
)
from ulna.passes.fold_constants import fold_constants, fold_empty
from ulna.passes.fold_pads import fold_pad_into_conv, fold_pad_into_pool
from ulna.passes.fuse_qdq import EXACT_QDQ_FUSIONS, QDQ_FUSIONS
from ulna.passes.hoist_elementwise import hoist_elementwise
from ulna.passes.keep_blocks import keep_blocks
from ulna.passes.litert_floats import quantizes_floats, with_litert_floats
from ulna.passes.merge_casts import merge_casts
from ulna.passes.merge_clamps import extreme_as_clamp, merge_clamps
from ulna.passes.merge_movement import (
    merge_broadcasts,
    merge_concats,
    merge_pads,
    merge_reshapes,
    merge_slices,
    merge_transposes,
    slice_one_part,
    transpose_as_reshape,
)
from ulna.passes.optimizer import Applied, Optimizer
from ulna.passes.permute_weights import permute_weights
from ulna.passes.pool_in_place import pooling_in_place
from ulna.passes.quantization import AFTER_LOWERING, Lowerings, lower_quantization
from ulna.passes.recognise_activations import recognise_gated_activation
from ulna.passes.recognise_attention import recognise_attention
from ulna.passes.recognise_norms import recognise_norm
from ulna.passes.recognise_softmax import recognise_softmax
from ulna.passes.sink_transposes import (
    merge_across_reshape,
    sink_through_gather,
    sink_through_reshape,
    sink_transpose,
)
from ulna.passes.widen_halves import widen_halves

# These remove nodes, and leave transposes as they are for the layout pass to find.
CLEANING = (
    fold_constants,
    fold_empty,
    take_constant_branch,
    bind_constants,
    drop_same_type,
    drop_neutral_parameters,
    drop_neutral_operand,
    drop_decided_select,
    drop_broadcasts,
    merge_reshapes,
    merge_transposes,
    merge_broadcasts,
    merge_slices,
    slice_one_part,
    merge_pads,
    merge_concats,
    merge_casts,
    extreme_as_clamp,
    merge_clamps,
)
SINKING = (merge_transposes, sink_transpose, sink_through_reshape, sink_through_gather)
# These keep every bit, so they may also run on lowered integer arithmetic.
EXACT = (
    *CLEANING,
    transpose_as_reshape,
    fold_pad_into_conv,
    fold_pad_into_pool,
    dilate_convolution,
    crop_padding,
    merge_across_reshape,
    hoist_elementwise,
)
# These may round floats differently, so they must not see lowered arithmetic.
INEXACT = (
    open_batch_norm,
    fold_into_weights,
    fold_input_scale,
    scale_an_operand,
    permute_weights,
    recognise_gated_activation,
    recognise_norm,
    recognise_softmax,
    recognise_attention,
    power_as_product,
    divide_as_multiply,
)


def optimize(
    graph: Graph,
    options: Options,
    keeps: Callable[[Node], bool],
    lowerings: Lowerings | None = None,
    for_export: bool = False,
) -> Graph:
    """A graph with no quantized types, in which all that `keeps` rejects is a primitive.

    `lowerings` are tried on quantized operators before those of the rounding.
    `for_export` keeps float
    layers whole, where reference rounding would spell out the order of their sums.
    """
    return _run_passes(graph, Optimizer(options), keeps, lowerings, for_export)


def list_rewrites(graph: Graph, options: Options, keeps: Callable[[Node], bool]) -> list[Applied]:
    """The rewrites that `optimize` applies, in order. `rewrite_limit=n` keeps the first `n`."""
    optimizer = Optimizer(options)
    _run_passes(graph, optimizer, keeps)
    return optimizer.applied


def _run_passes(
    graph: Graph,
    optimizer: Optimizer,
    keeps: Callable[[Node], bool],
    lowerings: Lowerings | None = None,
    for_export: bool = False,
) -> Graph:
    run, simplify, sweep = optimizer.run, optimizer.simplify, optimizer.sweep
    graph = run("read", graph, _detached)
    graph = run("widen", graph, widen_halves)
    kinds = operators_in(graph)
    if DecodeBlocks in kinds:
        graph = run("blocks", graph, partial(sweep, rewrites=(keep_blocks,)))
    if Convert in kinds or Transpose in kinds:
        graph = run("clean", graph, partial(simplify, rewrites=CLEANING, sweeps=1))
    keeps_float_bits = optimizer.options.rounding == "reference" and quantizes_floats(graph)
    if keeps_float_bits:
        graph = run("qdq", graph, partial(sweep, rewrites=EXACT_QDQ_FUSIONS))
        graph = graph if for_export else run("floats", graph, with_litert_floats)
    elif Convert in kinds:
        graph = run("qdq", graph, partial(sweep, rewrites=QDQ_FUSIONS))
    if Transpose in kinds:
        graph = run("layout", graph, partial(sweep, rewrites=SINKING, revisit=False))
    graph = run(
        "fuse", graph, partial(simplify, rewrites=EXACT if keeps_float_bits else EXACT + INEXACT)
    )
    lower = partial(lower_quantization, rounding=optimizer.options.rounding, preferred=lowerings)
    graph = run("lower", graph, lower)
    if Pool in kinds and Transpose in kinds:
        graph = run("pools", graph, partial(sweep, rewrites=(pooling_in_place(keeps),)))
    graph = run("decompose", graph, partial(decompose, keeps=keeps))
    graph = run("tidy", graph, partial(simplify, rewrites=EXACT + AFTER_LOWERING))
    return _without_dead_tensors(graph)


def _detached(graph: Graph) -> Graph:
    """`graph` with inputs of its own, if it was cut from another: no rewrite may look past them."""
    if all(value.node is None and value.data is None for value in graph.arguments):
        return graph
    return detach(graph)


def _without_dead_tensors(graph: Graph) -> Graph:
    """Names must not keep alive the weights that were folded into others."""
    live = {*graph.arguments, *graph.results, *graph.readers}
    return dataclasses.replace(graph, tensors={n: v for n, v in graph.tensors.items() if v in live})
