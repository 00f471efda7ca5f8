"""A workload's input and output tensors on the device.

The host reads and writes a staging buffer. The copy to or from that buffer is part of the
workload's own submission, so a transfer needs no separate one.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

from ulna.backends.gpu.device.adapters import Device
from ulna.backends.gpu.device.native import Staging
from ulna.ir.types import Array, DType
from ulna.memory.handles import TensorHandle, TensorHandleFactory


class DeviceTensor(TensorHandle):
    """A handle that is its own `tensor`. Workloads read `source` and write all `targets`."""

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape, self.dtype, self._device = shape, dtype, device
        self._bytes = math.prod(shape) * dtype.itemsize
        # Copies move whole words.
        self.size = max(math.ceil(self._bytes / 4), 1) * 4
        self.is_from_host = False
        self._mapped: Staging | None = None

    @property
    def tensor(self) -> DeviceTensor:
        return self

    @cached_property
    def _resident(self) -> Any:
        return self._device.buffer(self.size, "COPY_SRC|COPY_DST")

    @cached_property
    def _upload(self) -> Staging:
        return Staging(self._device, self.size, is_upload=True)

    @cached_property
    def _download(self) -> Staging:
        return Staging(self._device, self.size, is_upload=False)

    @property
    def source(self) -> Any:
        return self._upload.buffer if self.is_from_host else self._resident

    @property
    def targets(self) -> tuple[Any, ...]:
        return self._resident, self._download.buffer

    def map(self, write: bool = False) -> Array:
        with self._device.using():
            self.is_from_host |= write
            staging = self._upload if self.is_from_host else self._download
            memory = staging.map()
        self._mapped = staging
        return memory[: self._bytes].view(self.dtype).reshape(self.shape)

    def unmap(self) -> None:
        if self._mapped:
            self._mapped.unmap()
        self._mapped = None


class DeviceFactory(TensorHandleFactory):
    name = "gpu"

    def __init__(self, device: Device) -> None:
        self._device = device

    def create(self, shape: tuple[int, ...], dtype: DType) -> TensorHandle:
        return DeviceTensor(self._device, shape, dtype)
