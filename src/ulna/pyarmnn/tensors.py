"""`TensorShape`, `TensorInfo`, the tensor classes, and PyArmNN's helper functions for them."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ulna.formats.armnn import schema
from ulna.formats.armnn.tensors import DTYPES, const_tensor, data_type_of
from ulna.ir.dims import static
from ulna.ir.types import Array, DType, TensorType, as_dtype, limits
from ulna.pyarmnn.enums import ENUMS
from ulna.pyarmnn.errors import ArmNNError

_DATA_TYPES = ENUMS["DataType"]
_FLOAT32 = _DATA_TYPES.index("Float32")
_QUANTIZED = ("uint8", "int8", "int16", "int32")


class TensorShape:
    def __init__(self, sizes: Iterable[int] = ()) -> None:
        self._sizes = [int(size) for size in sizes]

    def GetNumDimensions(self) -> int:
        return len(self._sizes)

    def GetNumElements(self) -> int:
        return math.prod(self._sizes) if self._sizes else 0

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[int]:
        return iter(self._sizes)

    def __getitem__(self, axis: int) -> int:
        return self._sizes[axis]

    def __setitem__(self, axis: int, size: int) -> None:
        self._sizes[axis] = size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorShape) and self._sizes == other._sizes

    def __repr__(self) -> str:
        counts = f"NumDimensions: {len(self)}, NumElements: {self.GetNumElements()}"
        return f"TensorShape{{Shape({', '.join(map(str, self))}), {counts}}}"


@dataclass(init=False, repr=False)
class TensorInfo:
    _shape: tuple[int, ...]
    _data_type: int
    _scale: float
    _offset: int
    _constant: bool

    def __init__(
        self,
        shape: Iterable[int] | TensorInfo = (),
        dataType: int = _FLOAT32,
        quantizationScale: float = 0.0,
        quantizationOffset: int = 0,
        isConstant: bool = False,
    ) -> None:
        if isinstance(shape, TensorInfo):
            vars(self).update(vars(shape))
            return
        self.SetShape(shape)
        self.SetDataType(dataType)
        self.SetQuantizationScale(quantizationScale)
        self._offset, self._constant = quantizationOffset, isConstant

    @staticmethod
    def of(type: TensorType) -> TensorInfo:
        """Describe an IR type. As in Arm NN, a scalar is given the shape `[1]`."""
        data_type = _DATA_TYPES.index(data_type_of(type.dtype))
        quantization = type.quantization
        scale, zero = (
            (quantization.scale, quantization.zero_point)
            if quantization and quantization.axis is None
            else (0.0, 0)
        )
        return TensorInfo(static(type.shape) or (1,), data_type, scale, zero)

    @property
    def dtype(self) -> DType:
        if (name := _DATA_TYPES[self._data_type]) not in DTYPES:
            raise ValueError(f"tensors of {name} are not supported")
        return DTYPES[name]

    def as_table(self) -> schema.TensorInfo:
        return schema.TensorInfo(
            dimensions=self._shape,
            data_type=data_type_of(self.dtype),
            quantization_scale=self._scale,
            quantization_offset=self._offset,
        )

    def GetShape(self) -> TensorShape:
        return TensorShape(self._shape)

    def SetShape(self, shape: Iterable[int]) -> None:
        self._shape = tuple(map(int, shape))
        if min(self._shape, default=0) < 0:
            raise ArmNNError(f"the shape {self._shape} has a negative size")

    def GetNumDimensions(self) -> int:
        return len(self._shape)

    def GetNumElements(self) -> int:
        return self.GetShape().GetNumElements()

    def GetNumBytes(self) -> int:
        return self.GetNumElements() * self.dtype.itemsize

    def GetDataType(self) -> int:
        return self._data_type

    def SetDataType(self, dataType: int) -> None:
        if dataType not in range(len(_DATA_TYPES)):
            raise ValueError(f"expected one of the DataType_ numbers, but got {dataType!r}")
        self._data_type = dataType

    def GetQuantizationScale(self) -> float:
        return self._scale

    def SetQuantizationScale(self, scale: float) -> None:
        self._scale = float(np.float32(scale))

    def GetQuantizationOffset(self) -> int:
        return self._offset

    def SetQuantizationOffset(self, offset: int) -> None:
        self._offset = offset

    def IsQuantized(self) -> bool:
        return _DATA_TYPES[self._data_type].startswith("Q")

    def IsConstant(self) -> bool:
        return self._constant

    def SetConstant(self, IsConstant: bool = True) -> None:
        self._constant = IsConstant

    def IsTypeSpaceMatch(self, other: TensorInfo) -> bool:
        same_quantization = (self._scale, self._offset) == (other._scale, other._offset)
        return self._data_type == other._data_type and (same_quantization or not self.IsQuantized())

    def __repr__(self) -> str:
        return (
            f"TensorInfo{{DataType: {self._data_type}, IsQuantized: {self.IsQuantized():d}, "
            f"QuantizationScale: {self._scale:f}, QuantizationOffset: {self._offset}, "
            f"IsConstant: {self._constant:d}, NumDimensions: {self.GetNumDimensions()}, "
            f"NumElements: {self.GetNumElements()}}}"
        )


class _BaseTensor:
    """`array` is the tensor's memory, reshaped to the shape in its `TensorInfo`.

    A strided array keeps its own shape, and is reshaped for each run. Reshaping may copy it, and a
    copy would miss what the program writes to the array between runs.
    """

    _info: TensorInfo
    _memory: Array
    array: Array
    shape_and_dtype: tuple[tuple[int, ...], DType]

    def _wrap(self, info: TensorInfo, memory: Array) -> None:
        self._info, self._memory = info, memory
        shape = info._shape or (0,)
        keeps_shape = memory.shape == shape or not memory.flags.c_contiguous
        self.array = memory if keeps_shape else memory.reshape(shape)
        self.shape_and_dtype = self.array.shape, memory.dtype

    def get_memory_area(self) -> Array:
        return self._memory

    def GetInfo(self) -> TensorInfo:
        return copy.copy(self._info)

    def GetShape(self) -> TensorShape:
        return self._info.GetShape()

    def GetDataType(self) -> int:
        return self._info.GetDataType()

    def GetNumBytes(self) -> int:
        return self._info.GetNumBytes()

    def GetNumDimensions(self) -> int:
        return self._info.GetNumDimensions()

    def GetNumElements(self) -> int:
        return self._info.GetNumElements()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}{{DataType: {self.GetDataType()}, "
            f"NumBytes: {self.GetNumBytes()}, NumDimensions: {self.GetNumDimensions()}, "
            f"NumElements: {self.GetNumElements()}}}"
        )


class Tensor(_BaseTensor):
    """Allocates memory for a `TensorInfo`, or shares the memory of another `Tensor`."""

    def __init__(self, source: TensorInfo | Tensor | None = None) -> None:
        if isinstance(source, Tensor):
            self._wrap(source._info, source._memory)
        else:
            info = TensorInfo(source or ())
            self._wrap(info, np.zeros(info.GetNumElements(), info.dtype))


class ConstTensor(_BaseTensor):
    """Pairs an array with a `TensorInfo`. The array is not copied, and stays writable."""

    def __init__(self, source: TensorInfo | _BaseTensor | None = None, data: Any = None) -> None:
        if not isinstance(source, TensorInfo):
            other = source or Tensor()
            self._wrap(other._info, other._memory)
            return
        if not isinstance(data, np.ndarray) or data.dtype != source.dtype:
            got = getattr(data, "dtype", type(data).__name__)
            raise TypeError(f"expected a NumPy array of {source.dtype}, but got {got}")
        if data.size != (count := math.prod(source._shape)):
            raise ValueError(f"ConstTensor requires {count} elements, {data.size} provided.")
        self._wrap(TensorInfo(source), data)

    def as_table(self) -> schema.ConstTensor:
        return const_tensor(self.array.reshape(self._info._shape).copy(), self._info.as_table())


Binding: TypeAlias = tuple[int, TensorInfo]


def make_input_tensors(
    inputs_binding_info: Sequence[Binding], input_data: Sequence[Array]
) -> list[tuple[int, ConstTensor]]:
    if len(inputs_binding_info) != len(input_data):
        raise ValueError(f"{len(inputs_binding_info)} inputs came with {len(input_data)} arrays")
    pairs = zip(inputs_binding_info, input_data, strict=True)
    return [(number, ConstTensor(info, array)) for (number, info), array in pairs]


def make_output_tensors(outputs_binding_info: Sequence[Binding]) -> list[tuple[int, Tensor]]:
    return [(number, Tensor(info)) for number, info in outputs_binding_info]


def workload_tensors_to_ndarray(workload_tensors: Sequence[tuple[int, _BaseTensor]]) -> list[Array]:
    """Views of the tensors, which the next run overwrites."""
    return [tensor.array.reshape(tensor._info._shape or 0) for _, tensor in workload_tensors]


def _range(dtype: str) -> tuple[int, int]:
    if dtype not in _QUANTIZED:
        raise ValueError(f"expected a dtype from {_QUANTIZED}, but got {dtype!r}")
    return limits(as_dtype(dtype))


def quantize(value: float, scale: float, offset: int, target_dtype: str) -> int:
    """Rounds ties away from zero, as in Arm NN."""
    (low, high), steps = _range(target_dtype), float(np.float32(value) / np.float32(scale))
    return int(min(max(np.trunc(steps + math.copysign(0.5, steps)) + offset, low), high))


def dequantize(value: int, scale: float, offset: int, from_dtype: str) -> float:
    low, high = _range(from_dtype)
    if not low <= value <= high:
        raise ValueError(f"{value} is outside the range of {from_dtype}")
    return float(np.float32(int(value) - offset) * np.float32(scale))
