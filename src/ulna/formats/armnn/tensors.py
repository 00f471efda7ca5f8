"""Conversions between Arm NN's tensor descriptions and Ulna's types."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from ulna.errors import UnsupportedError
from ulna.flatbuffers import damaged
from ulna.formats.armnn import schema
from ulna.formats.armnn.schema import ConstTensor, TensorInfo
from ulna.ir.dims import static
from ulna.ir.nodes import Value, constant
from ulna.ir.types import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    Array,
    DType,
    Quantization,
    TensorType,
    is_integer,
)

T = TypeVar("T")

DTYPES = {
    "Float16": FLOAT16,
    "Float32": FLOAT32,
    "QAsymmU8": UINT8,
    "Signed32": INT32,
    "Boolean": BOOL,
    "QSymmS16": INT16,
    "QAsymmS8": INT8,
    "Signed64": INT64,
    "QSymmS8": INT8,
    "QuantisedAsymm8": UINT8,
    "QuantisedSymm16": INT16,
}
_MAX_RANK = 5


def present(item: T | None, what: str) -> T:
    if item is None:
        raise damaged(f"{what} is missing")
    return item


def shape_of(info: TensorInfo) -> tuple[int | None, ...] | None:
    """The shape, with None for each unspecified size. None if even the rank is unspecified."""
    if info.dimensionality == schema.SCALAR:
        return ()
    if info.dimensionality == schema.UNSPECIFIED or not info.dimensions:
        return None
    unspecified = {axis for axis, given in enumerate(info.dimension_specificity) if not given}
    return tuple(None if axis in unspecified else size for axis, size in enumerate(info.dimensions))


def fixed_shape_of(info: TensorInfo | None) -> tuple[int, ...] | None:
    """The shape, if all of it is specified."""
    shape = shape_of(info) if info else None
    return None if shape is None or None in shape else tuple(size or 0 for size in shape)


def quantization_of(info: TensorInfo, axis: int | None = None) -> Quantization | None:
    """The quantization of a constant, or None.

    A scale of 0 means that none was set. For 32 and 64-bit integers, so does a scale of 1.
    """
    dtype = DTYPES[info.data_type]
    scales = info.quantization_scales or (info.quantization_scale,)
    if not is_integer(dtype) or not any(scales) or (dtype.itemsize > 2 and scales == (1,)):
        return None
    axis = info.quantization_dim if axis is None else axis
    return Quantization(dtype, scales, info.quantization_offset, axis)


def computed_quantization(info: TensorInfo) -> Quantization | None:
    """The quantization of a tensor that is not a constant, or None.

    Arm NN's parsers leave stray scales on 32 and 64-bit integers, and those are ignored.
    """
    return quantization_of(info) if DTYPES[info.data_type].itemsize <= 2 else None


def array_of(tensor: ConstTensor) -> Array:
    """The elements, as a view of the file."""
    info = present(tensor.info, "a constant's type")
    dtype, shape = DTYPES[info.data_type], shape_of(info)
    elements: Any = getattr(tensor.data, "data", None)
    raw = present(elements, "a constant's data").view(UINT8)
    sizes = [size or 0 for size in shape or ()]
    if raw.size != math.prod(sizes) * dtype.itemsize:
        raise damaged(f"a constant of {dtype}{sizes} has {raw.size} bytes")
    array: Array = raw != 0 if dtype == BOOL else raw.view(dtype)
    return array.reshape(sizes)


def value_of(tensor: ConstTensor) -> Value:
    array = array_of(tensor)
    return constant(array, quantization=quantization_of(present(tensor.info, "a type")))


def data_type_of(dtype: DType, per_axis: bool = False) -> str:
    names = [name for name, known in DTYPES.items() if known == dtype]
    if not names:
        raise UnsupportedError(f"Arm NN's files have no {dtype}")
    return "QSymmS8" if per_axis and dtype == INT8 else names[0]


def info_of(type: TensorType, is_constant: bool = False) -> TensorInfo:
    shape, quantization = static(type.shape), type.quantization
    if type.rank > _MAX_RANK or 0 in shape:
        raise UnsupportedError(f"Arm NN has no empty tensors and at most {_MAX_RANK} axes: {type}")
    per_axis = quantization is not None and quantization.axis is not None
    info = TensorInfo(
        dimensions=shape or (1,),
        data_type=data_type_of(type.dtype, per_axis),
        dimensionality=schema.SPECIFIED if shape else schema.SCALAR,
        dimension_specificity=(True,) * max(type.rank, 1),
        is_constant=is_constant,
    )
    if quantization:
        scales = np.ravel(quantization.scale)
        zeros = set(np.ravel(quantization.zero_point).tolist())
        if len(zeros) > 1:
            raise UnsupportedError(f"Arm NN has one zero point for a tensor: {type}")
        info.quantization_scale, info.quantization_offset = float(scales[0]), zeros.pop()
        if quantization.axis is not None:
            info.quantization_scales, info.quantization_dim = quantization.scale, quantization.axis
    return info


def const_tensor(array: Array, info: TensorInfo) -> ConstTensor:
    bits = np.ascontiguousarray(array).reshape(-1).view(f"i{array.itemsize}")
    return ConstTensor(info=info, data=schema.DATA[array.itemsize](data=bits))


def tensor_of(value: Value) -> ConstTensor:
    if value.data is None:
        raise UnsupportedError("Arm NN needs its weights to be constants")
    return const_tensor(value.data, info_of(value.type, is_constant=True))
