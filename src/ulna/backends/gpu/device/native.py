"""The calls that every inference makes, straight to wgpu's C library.

wgpu's own wrappers take longer over a dispatch than a small kernel runs, and wait for a mapping on
another thread. This is the only file that reaches behind them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from wgpu.backends.wgpu_native._api import libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

from ulna.backends.gpu.device.adapters import Device
from ulna.ir.types import Array

_PENDING = 0


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)")  # type: ignore[untyped-decorator]
def _on_mapped(status: int, message: Any, state: Any, unused: Any) -> None:
    ffi.cast("int *", state)[0] = status


class Staging:
    """A buffer that the host writes for the GPU to copy, or reads after the GPU has copied."""

    def __init__(self, device: Device, size: int, is_upload: bool) -> None:
        self._device, self._size = device, size
        self.buffer = device.buffer(
            size, "MAP_WRITE|COPY_SRC" if is_upload else "MAP_READ|COPY_DST"
        )
        self._mode = lib.WGPUMapMode_Write if is_upload else lib.WGPUMapMode_Read
        self._state = ffi.new("int *")
        self._callback = ffi.new("WGPUBufferMapCallbackInfo *")
        self._callback.mode = lib.WGPUCallbackMode_AllowProcessEvents
        self._callback.callback, self._callback.userdata1 = _on_mapped, self._state

    def map(self) -> Array:
        """The bytes, once all that was submitted is done with them."""
        handle, self._state[0] = self.buffer._internal, _PENDING
        libf.wgpuBufferMapAsync(handle, self._mode, 0, self._size, self._callback[0])
        while self._state[0] == _PENDING:
            lib.wgpuDevicePoll(self._device.wgpu._internal, True, ffi.NULL)
        if self._state[0] != lib.WGPUMapAsyncStatus_Success:
            raise self._device.lose("its memory cannot be mapped")
        memory = ffi.buffer(lib.wgpuBufferGetMappedRange(handle, 0, self._size), self._size)
        return np.frombuffer(memory, np.uint8)

    def unmap(self) -> None:
        lib.wgpuBufferUnmap(self.buffer._internal)


class Launches:
    """Dispatches, each a pipeline, a bind group and a grid, ready to be recorded many times."""

    def __init__(self, launches: Sequence[tuple[Any, Any, tuple[int, int]]]) -> None:
        self.launches = launches
        self._handles = [(p._internal, group._internal, *grid) for p, group, grid in launches]

    def record(self, encoder: Any) -> None:
        compute = encoder.begin_compute_pass()
        handle = compute._internal
        for pipeline, group, across, down in self._handles:
            lib.wgpuComputePassEncoderSetPipeline(handle, pipeline)
            lib.wgpuComputePassEncoderSetBindGroup(handle, 0, group, 0, ffi.NULL)
            lib.wgpuComputePassEncoderDispatchWorkgroups(handle, across, down, 1)
        compute.end()


def tick_seconds(device: Device) -> float:
    """How long a tick of the GPU's timestamps is."""
    return float(lib.wgpuQueueGetTimestampPeriod(device.wgpu.queue._internal)) * 1e-9
