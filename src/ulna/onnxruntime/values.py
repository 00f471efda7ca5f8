"""`OrtValue` and `IOBinding`, over NumPy arrays."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.ir.types import Array, DType, as_dtype
from ulna.onnxruntime.errors import UsageError
from ulna.onnxruntime.metadata import type_name


class OrtValue:
    def __init__(self, array: Array) -> None:
        self._array = array

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: Array, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        _check_device(device_type)
        return OrtValue(np.asarray(numpy_obj, order="C"))

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return OrtValue.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    @staticmethod
    def from_dlpack(data: Any) -> OrtValue:
        return OrtValue(np.from_dlpack(data))

    def numpy(self) -> Array:
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def update_inplace(self, data: Array | OrtValue) -> None:
        np.copyto(self._array, np.asarray(data), casting="no")

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    has_value = is_tensor


class IOBinding:
    """An output that is bound to None gets new memory in each run."""

    def __init__(self, session: object = None) -> None:
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Array | None] = {}
        self.results: list[Array] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue.numpy()

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _check_device(device_type)
        self.inputs[name] = _at_address(buffer_ptr, shape, element_type)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] = (),
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        self.outputs[name] = _at_address(buffer_ptr, shape, element_type) if buffer_ptr else None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.outputs[name] = ortvalue.numpy()

    def get_outputs(self) -> list[OrtValue]:
        return list(map(OrtValue, self.results))

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [array.copy() for array in self.results]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    synchronize_outputs = synchronize_inputs


def _check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise UsageError(f"expected the device 'cpu', but got {device_type!r}")


def _dtype(element_type: Any) -> DType:
    """A NumPy type, or ONNX's number for one."""
    from ulna.formats.onnx.tensors import dtype_of

    return dtype_of(element_type) if isinstance(element_type, int) else as_dtype(element_type)


def _at_address(address: int, shape: Sequence[int], element_type: Any) -> Array:
    dtype = _dtype(element_type)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
