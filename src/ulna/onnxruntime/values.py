"""`OrtValue` and `IOBinding`, over NumPy arrays."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulna.ir.types import Array, DType, as_dtype
from ulna.onnxruntime.devices import OrtMemoryInfo, require_cpu
from ulna.onnxruntime.errors import UsageError
from ulna.onnxruntime.metadata import type_name

_DLPACK_CPU = (1, 0)  # The device type and number.
_ONNX_STRING = 8


class OrtValue:
    """A tensor that shares its array's memory, or a model's sequence or map output."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_cpu(device_type)
        return OrtValue(np.asarray(numpy_obj, order="C"))

    @staticmethod
    def ortvalue_from_numpy_with_onnx_type(data: Array, onnx_element_type: int) -> OrtValue:
        """Reinterprets the bits of `data`, for types such as bfloat16 that NumPy lacks."""
        dtype = _unpacked_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise UsageError(f"{data.dtype} and {dtype} have different sizes")
        return OrtValue(np.asarray(data, order="C").view(dtype))

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        device_type = memory_info.name if memory_info else device_type
        return OrtValue.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    @staticmethod
    def from_dlpack(data: Any) -> OrtValue:
        """Shares the memory of an object that has `__dlpack__`, or of a DLPack capsule."""
        is_capsule = not hasattr(data, "__dlpack__")
        array = np.from_dlpack(_Capsule(data) if is_capsule else data)
        if not array.flags.c_contiguous:
            raise UsageError("an OrtValue can only share the memory of a contiguous tensor")
        if is_capsule:
            # NumPy makes a capsule's memory read-only, but it may be bound as an output.
            array = _at_address(array.ctypes.data, array.shape, array.dtype, owner=array)
        return OrtValue(array)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def numpy(self) -> Array:
        if not isinstance(self._value, np.ndarray):
            raise UsageError("this OrtValue is not a tensor")
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def update_inplace(self, data: Array | OrtValue) -> None:
        target, source = self.numpy(), np.asarray(data)
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise UsageError(
                f"expected {target.size} elements of {target.dtype}, "
                f"but got {source.size} of {source.dtype}"
            )
        target[...] = source.reshape(target.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        dtype = self._element_dtype()
        name = "tensor(string)" if dtype.hasobject else type_name(dtype)
        return name if self.is_tensor() else f"seq({name})"

    def element_type(self) -> int:
        """The type's number in ONNX's `TensorProto.DataType`."""
        from ulna.formats.onnx.tensors import code_of

        dtype = self._element_dtype()
        return _ONNX_STRING if dtype.hasobject else code_of(dtype)

    def _element_dtype(self) -> DType:
        tensor: Array = (
            self._value[0] if self.is_tensor_sequence() and self._value else self.numpy()
        )
        return tensor.dtype

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and all(isinstance(x, np.ndarray) for x in self._value)

    def is_sparse_tensor(self) -> bool:
        return False


@dataclass(frozen=True)
class _Capsule:
    """Gives a bare DLPack capsule the methods that `np.from_dlpack` calls."""

    capsule: object

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


class IOBinding:
    """A session's inputs and outputs. An output without a buffer gets new memory in each run."""

    def __init__(self, session: object = None) -> None:
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Array | None] = {}
        self.results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue._value

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.inputs[name] = _at_address(buffer_ptr, shape, element_type)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if not buffer_ptr:
            self.outputs[name] = None
        elif element_type is None or shape is None:
            raise UsageError(f"the buffer for {name!r} needs an `element_type` and a `shape`")
        else:
            self.outputs[name] = _at_address(buffer_ptr, shape, element_type)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.outputs[name] = ortvalue.numpy()

    def get_outputs(self) -> list[OrtValue]:
        return list(map(OrtValue, self.results))

    def copy_outputs_to_cpu(self) -> list[Any]:
        return copy.deepcopy(self.results)

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self.results = []

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    synchronize_outputs = synchronize_inputs


def _dtype(element_type: Any) -> DType:
    """The dtype for a NumPy type, or for a number in ONNX's `TensorProto.DataType`."""
    from ulna.formats.onnx.tensors import dtype_of

    return dtype_of(element_type) if isinstance(element_type, int) else as_dtype(element_type)


def _unpacked_dtype(element_type: Any) -> DType:
    """The dtype of a program's own buffer, which must use whole bytes for each element."""
    from ulna.formats.onnx.tensors import NARROW_BITS

    dtype = _dtype(element_type)
    if dtype.kind == "V" and dtype.name in NARROW_BITS:
        raise UsageError(f"a buffer of packed {dtype} is not supported: give an array of {dtype}")
    return dtype


def _at_address(
    address: int, shape: Sequence[int], element_type: Any, owner: object = None
) -> Array:
    """An array over existing memory. It keeps `owner` alive."""
    dtype = _unpacked_dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise UsageError(f"the buffer for {dtype}{list(shape)} is a null pointer")
    memory: Any = (ctypes.c_char * size).from_address(address)
    memory.owner = owner
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
