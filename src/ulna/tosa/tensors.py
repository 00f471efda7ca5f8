"""TOSA's element types, and their bytes in a file."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.ir.nodes import Value
from ulna.ir.types import INT64, Array, DType, TensorType, as_dtype

# The limit of TOSA's level 8K, and of Arm's own tools.
MAX_RANK = 6
_NAMES = {
    "bool": "BOOL",
    "int8": "INT8",
    "int16": "INT16",
    "int32": "INT32",
    "int64": "INT48",
    "float16": "FP16",
    "bfloat16": "BF16",
    "float32": "FP32",
}
_DTYPES = {"INT4": "int8", "SHAPE": "int64", **{name: dtype for dtype, name in _NAMES.items()}}


class ShapeOperand(Value):
    """A constant list of sizes or offsets, which is written as a `CONST_SHAPE` operand."""

    def __init__(self, numbers: Iterable[int]) -> None:
        data = np.array(list(numbers), INT64)
        super().__init__(TensorType(data.shape, INT64), data=data)


def type_name(value: Value) -> str:
    """TOSA's name for the type of the elements, or NumPy's if TOSA has no such type."""
    return "SHAPE" if isinstance(value, ShapeOperand) else name_of(value.dtype)


@functools.cache
def name_of(dtype: DType) -> str:
    return _NAMES.get(dtype.name, dtype.name)


def dtype_of(name: str) -> DType:
    if name not in _DTYPES:
        raise UnsupportedError(f"expected tensors of the types {list(_DTYPES)}, but got {name}")
    return as_dtype(_DTYPES[name])


def unpack(data: Array, name: str, shape: tuple[int, ...]) -> Array:
    """Decode a constant of the TOSA type `name`. Short ones are padded, so `data` may be longer."""
    dtype, count = dtype_of(name), math.prod(shape)
    size = {"INT4": (count + 1) // 2, "INT48": 6 * count}.get(name, count * dtype.itemsize)
    if data.size < size:
        raise ModelError(f"{name}{list(shape)} takes {size} bytes, but has {data.size}")
    data = data[:size]
    if name == "INT4":
        elements = (np.stack([data << 4, data], -1).view(dtype) >> 4).ravel()[:count]
    elif name == "INT48":
        elements = np.pad(data.reshape(count, 6), ((0, 0), (2, 0))).view(dtype) >> 16
    else:
        elements = data != 0 if name == "BOOL" else data.view(dtype)
    return np.asarray(elements).reshape(shape)


def pack(elements: Array, name: str) -> Array:
    data = np.ascontiguousarray(elements).reshape(-1).view(np.uint8)
    data = data.reshape(-1, 8)[:, :6].ravel() if name == "INT48" else data
    return np.frombuffer(data.tobytes().ljust(8, b"\0"), np.uint8) if data.size < 8 else data
