"""Tensor types: a shape, a NumPy dtype and, for a quantized tensor, a `Quantization`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ulna.errors import ModelError
from ulna.ir.dims import Dim, Expr, Shape, check_formula, product
from ulna.limits import check_tensor

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

Array: TypeAlias = np.ndarray[tuple[Any, ...], np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)


def as_dtype(dtype: DTypeLike) -> DType:
    """`np.dtype`, which here also knows the names of bfloat16 and the other small types."""
    try:
        return np.dtype(dtype)
    except TypeError:
        import ml_dtypes  # noqa: F401  # Importing it, which is slow, registers the names.
    try:
        return np.dtype(dtype)
    except TypeError:
        raise ModelError(f"expected a type of numbers, but got {dtype!r}") from None


def is_half(dtype: DType) -> bool:
    """Whether `dtype` is float16 or bfloat16. Both are computed in float32 and then rounded."""
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def is_float(dtype: DType) -> bool:
    return dtype in (FLOAT32, FLOAT64) or is_half(dtype)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


@cache
def limits(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value of `dtype`; infinite for floats."""
    if dtype == BOOL:
        return False, True
    if is_integer(dtype):
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return -np.inf, np.inf


@dataclass(frozen=True, init=False)
class Quantization:
    """`real = scale * (stored - zero_point)`, stored as `dtype`.

    Per tensor, `scale` and `zero_point` are numbers and `axis` is None. Otherwise both are
    tuples, with an entry for each position along `axis`. Scales are rounded to float32.
    """

    dtype: DType
    scale: Any
    zero_point: Any
    axis: int | None

    def __init__(
        self, dtype: DTypeLike, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None
    ) -> None:
        stored = as_dtype(dtype)
        scales = np.asarray(scale, np.float32).ravel()
        zeros = np.asarray(zero_point, np.int64).ravel()
        if not is_integer(stored):
            raise ModelError(f"quantized values must be integers, not {stored}")
        if not scales.size or not np.all(np.isfinite(scales) & (scales >= 0)):
            raise ModelError(f"a quantization scale must be finite and not negative: {scales}")
        if zeros.size not in (1, scales.size):
            raise ModelError(f"{scales.size} scales came with {zeros.size} zero points")
        low, high = limits(stored)
        if zeros.min() < low or zeros.max() > high:
            raise ModelError(f"the zero point {zeros} is outside the range of {stored}")
        if scales.size == 1:
            fields = (stored, scales.item(), zeros.item(), None)
        elif axis is None or axis < 0:
            raise ModelError(f"{scales.size} scales need an axis, counted from 0; got {axis}")
        else:
            zeros = np.broadcast_to(zeros, scales.shape)
            fields = (stored, tuple(scales.tolist()), tuple(zeros.tolist()), axis)  # type: ignore[assignment]
        self.__dict__.update(zip(("dtype", "scale", "zero_point", "axis"), fields, strict=True))

    def on_axis(self, axis: int) -> Quantization:
        return Quantization(self.dtype, self.scale, self.zero_point, axis)

    def arrays(self, rank: int) -> tuple[Array, Array]:
        """The float32 scales and int64 zero points, shaped to broadcast over a tensor."""
        shape = () if self.axis is None else (-1,) + (1,) * (rank - self.axis - 1)
        scales = np.array(self.scale, np.float32).reshape(shape)
        return scales, np.array(self.zero_point, np.int64).reshape(shape)

    def __str__(self) -> str:
        if self.axis is None:
            return f"scale {self.scale:.6g}, zero point {self.zero_point}"
        return f"{len(self.scale)} scales on axis {self.axis}"


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType
    quantization: Quantization | None = None

    def __post_init__(self) -> None:
        check_tensor(self.shape, self.dtype.itemsize)
        for dim in self.shape:
            if type(dim) is Expr:
                check_formula(dim)
        quantization = self.quantization
        if quantization is None:
            return
        if quantization.dtype != self.dtype:
            raise ModelError(f"a {self.dtype} tensor is quantized as {quantization.dtype}")
        axis = quantization.axis
        if axis is not None and self.shape[axis : axis + 1] != (len(quantization.scale),):
            raise ModelError(f"{quantization} do not fit the shape {list(self.shape)}")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    @property
    def real(self) -> TensorType:
        """This type once it is dequantized: float32 if it is quantized, and otherwise itself."""
        return self if self.quantization is None else TensorType(self.shape, FLOAT32)

    @property
    def stored(self) -> TensorType:
        """This type without its quantization: the plain integers that are in memory."""
        return self if self.quantization is None else TensorType(self.shape, self.dtype)

    def with_shape(self, shape: Shape) -> TensorType:
        return TensorType(tuple(shape), self.dtype, self.quantization)

    def __str__(self) -> str:
        text = f"{self.dtype}{list(self.shape)}"
        return text if self.quantization is None else f"{text} ({self.quantization})"


def dequantize_array(stored: Array, quantization: Quantization) -> Array:
    scales, zeros = quantization.arrays(stored.ndim)
    return np.asarray(np.multiply(stored - zeros if zeros.any() else stored, scales, dtype=FLOAT32))
