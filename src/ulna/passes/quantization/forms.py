"""Which forms are tried for which operator, in each rounding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ulna.ir.nodes import Op
from ulna.ops.contraction import Conv, ConvTranspose, FullyConnected, MatMul
from ulna.ops.elementwise import Binary, Clamp, Select
from ulna.ops.movement import Concat, Pad
from ulna.ops.normalization import Softmax
from ulna.ops.pooling import Pool
from ulna.ops.quantized import Convert
from ulna.ops.reduction import ArgExtreme, Mean, Reduce
from ulna.options import Rounding
from ulna.passes.quantization import (
    arithmetic,
    contraction,
    conversion,
    reduction,
    selection,
    softmax,
    tables,
)
from ulna.passes.quantization.site import Form

_FORMS: Mapping[type[Op], Sequence[Form]] = {
    ArgExtreme: [selection.position],
    Binary: [selection.extreme_of_two, arithmetic.arithmetic],
    Clamp: [selection.clamp],
    Concat: [selection.concatenation],
    Conv: [contraction.contraction],
    ConvTranspose: [contraction.contraction],
    Convert: [conversion.conversion],
    FullyConnected: [contraction.contraction],
    MatMul: [contraction.contraction],
    Mean: [reduction.mean],
    Pad: [selection.padding],
    Pool: [selection.extreme, reduction.pool],
    Reduce: [selection.extreme, reduction.total],
    Select: [selection.choice],
    Softmax: [softmax.softmax],
}


def forms_of(op: Op, rounding: Rounding) -> Iterator[Form]:
    """The last form takes any site."""
    yield from _FORMS.get(type(op), (selection.selection, tables.unary_function))
    yield conversion.in_floats
