"""`quantize` and `dequantize`: a model's own conversions, on NumPy arrays."""

from __future__ import annotations

from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from ulna.errors import InputError, ModelError
from ulna.ir.types import (
    FLOAT32,
    Array,
    Quantization,
    TensorType,
    dequantize_array,
    is_float,
    is_integer,
)
from ulna.options import Rounding


def quantize(reals: ArrayLike, quantization: Quantization, rounding: Rounding = "nearest") -> Array:
    """`round(reals / scale) + zero_point`, saturated to the dtype. NaN counts as zero.

    Ties go to even, or with `rounding="reference"` away from zero.
    """
    from ulna.passes.quantization.conversion import to_stored
    from ulna.passes.quantization.tables import evaluate_function

    if rounding not in get_args(Rounding):
        raise InputError(f"expected a rounding in {get_args(Rounding)}, but got {rounding!r}")
    array = _checked(reals, quantization)
    if not (is_float(array.dtype) or is_integer(array.dtype)):
        raise InputError(f"expected real numbers to quantize, but got {array.dtype}")
    with np.errstate(over="ignore"):
        return evaluate_function(
            lambda x: to_stored(x, quantization, rounding), array.astype(FLOAT32)
        )


def dequantize(stored: ArrayLike, quantization: Quantization) -> Array:
    """`(stored - zero_point) * scale`, in float32."""
    array = _checked(stored, quantization)
    if not is_integer(array.dtype):
        raise InputError(f"expected {quantization.dtype} to dequantize, but got {array.dtype}")
    return dequantize_array(array, quantization)


def _checked(numbers: ArrayLike, quantization: Quantization) -> Array:
    if not isinstance(quantization, Quantization):
        raise InputError(f"expected a ulna.Quantization, but got {quantization!r}")
    try:
        array = np.asarray(numbers)
        TensorType(array.shape, quantization.dtype, quantization)
    except (ModelError, ValueError) as error:
        raise InputError(str(error)) from None
    return array
