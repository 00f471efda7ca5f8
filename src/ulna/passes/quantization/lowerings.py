"""The lowerings to try for each operator, in order. The entry for `Op` is the default."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ulna.ir.nodes import Op
from ulna.ops.activations import LeakyRelu, Prelu, SquaredDifference
from ulna.ops.contraction import Conv, FullyConnected, MatMul
from ulna.ops.conv_transpose import ConvTranspose
from ulna.ops.elementwise import Binary, Clamp, Compare, Select, Unary
from ulna.ops.indexing import Gather, Scatter
from ulna.ops.movement import Concat, Pad
from ulna.ops.normalization import L2Normalize, LogSoftmax, Softmax
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Convert, RawIntegers
from ulna.ops.recurrent import Lstm, Svdf
from ulna.ops.reduction import ArgExtreme, Mean, Reduce
from ulna.ops.resize import Resize
from ulna.options import Rounding
from ulna.passes.quantization import conversion, nearest, reference, selection
from ulna.passes.quantization.contraction import contraction
from ulna.passes.quantization.dynamic_range import dynamic_range
from ulna.passes.quantization.recurrent import svdf
from ulna.passes.quantization.site import Lowering, Lowerings

_NEAREST: Mapping[type[Op], Sequence[Lowering]] = {
    Op: [selection.movement, nearest.functions.function],
    ArgExtreme: [selection.arg_extreme],
    Binary: [selection.min_or_max, nearest.arithmetic.arithmetic],
    Clamp: [selection.clamp],
    Compare: [nearest.arithmetic.comparison],
    Concat: [selection.on_requantized_operands],
    Conv: [contraction, dynamic_range],
    ConvTranspose: [contraction],
    Convert: [conversion.conversion],
    FullyConnected: [contraction, dynamic_range],
    Gather: [selection.movement, selection.per_axis_gather],
    L2Normalize: [nearest.normalization.l2_normalize],
    LogSoftmax: [nearest.normalization.softmax],
    Lstm: [nearest.recurrent.lstm],
    MatMul: [contraction, dynamic_range],
    Mean: [nearest.reduction.mean],
    Pad: [selection.padding],
    Pool: [selection.reduce_min_or_max, nearest.reduction.pool],
    Prelu: [nearest.arithmetic.prelu],
    Reduce: [
        selection.reduce_min_or_max,
        nearest.reduction.reduce_sum,
        nearest.reduction.reduce_product,
    ],
    Resize: [selection.movement, nearest.arithmetic.interpolation],
    Scatter: [selection.scatter],
    Select: [selection.on_requantized_operands],
    Softmax: [nearest.normalization.softmax],
    SquaredDifference: [nearest.arithmetic.squared_difference],
    Svdf: [svdf],
}

_REFERENCE: Mapping[type[Op], Sequence[Lowering]] = {
    Op: [reference.functions.function],
    Binary: [reference.arithmetic.arithmetic],
    Clamp: [reference.arithmetic.relu],
    Compare: [reference.arithmetic.comparison],
    Concat: [reference.arithmetic.concatenation],
    Convert: [],
    L2Normalize: [reference.normalization.l2_normalize],
    LeakyRelu: [reference.arithmetic.leaky_relu],
    LogSoftmax: [reference.normalization.log_softmax],
    Lstm: [reference.recurrent.lstm],
    Mean: [reference.reduction.mean],
    Pool: [reference.reduction.average_pool],
    Prelu: [reference.arithmetic.prelu],
    RawIntegers: [reference.arithmetic.raw_integers],
    Reduce: [reference.reduction.reduce_sum, reference.reduction.reduce_product],
    Resize: [reference.resize.bilinear],
    Softmax: [reference.normalization.softmax],
    SquaredDifference: [reference.arithmetic.squared_difference],
    Unary: [reference.arithmetic.absolute, reference.functions.function],
}


def lowerings_for(op: Op, rounding: Rounding, preferred: Lowerings) -> Iterator[Lowering]:
    """The lowerings to try for `op`. The last one, the float fallback, never declines."""
    if type(op) in preferred:
        yield preferred[type(op)]
    for lowerings in (_REFERENCE, _NEAREST) if rounding == "reference" else (_NEAREST,):
        yield from lowerings.get(type(op), lowerings[Op])
    yield conversion.float_fallback
