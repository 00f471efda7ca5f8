"""Direct calls to wgpu's C library. Only this file bypasses wgpu's Python wrappers.

The wrappers take longer to record a dispatch than a small kernel takes to run, and they wait for a
buffer mapping on another thread. Calls through `libf` raise wgpu's errors at once. Errors of calls
through `lib` are raised when the command encoder is finished.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from wgpu.backends.wgpu_native._api import GPUShaderModule, libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

from ulna.backends.gpu.device.adapters import Device
from ulna.ir.types import Array


class Copy(NamedTuple):
    source: Any
    source_offset: int
    target: Any
    target_offset: int
    size: int


class Launch(NamedTuple):
    pipeline: Any
    group: Any
    grid: tuple[int, int]


class Staging:
    """A buffer that the host writes for the GPU to copy, or reads after the GPU has copied."""

    def __init__(self, device: Device, size: int, is_upload: bool) -> None:
        self._device, self._size = device, size
        self.buffer = device.buffer(
            size, "MAP_WRITE|COPY_SRC" if is_upload else "MAP_READ|COPY_DST"
        )
        self._mode = lib.WGPUMapMode_Write if is_upload else lib.WGPUMapMode_Read
        self._statuses: list[int] = []
        # The callback is a builtin method. In Python code, a Ctrl-C could be raised inside the
        # callback, and both it and the status would be lost.
        self._on_mapped = ffi.callback("void(WGPUMapAsyncStatus)", self._statuses.append)
        self._callback = ffi.new("WGPUBufferMapCallbackInfo *")
        self._callback.mode = lib.WGPUCallbackMode_AllowProcessEvents
        self._callback.callback = ffi.cast("WGPUBufferMapCallback", self._on_mapped)

    def map(self) -> Array:
        """Wait until all submitted work is done with the buffer, and return its bytes."""
        handle, gpu = self.buffer._internal, self._device.wgpu._internal
        self._statuses.clear()
        try:
            libf.wgpuBufferMapAsync(handle, self._mode, 0, self._size, self._callback[0])
        finally:
            # Poll even after an error, so that the callback cannot fire after it has been freed.
            lib.wgpuDevicePoll(gpu, True, ffi.NULL)
        while not self._statuses:
            lib.wgpuDevicePoll(gpu, True, ffi.NULL)
        if self._statuses[0] != lib.WGPUMapAsyncStatus_Success:
            raise self._device.lose("its memory cannot be mapped")
        memory = ffi.buffer(lib.wgpuBufferGetMappedRange(handle, 0, self._size), self._size)
        return np.frombuffer(memory, np.uint8)

    def unmap(self) -> None:
        lib.wgpuBufferUnmap(self.buffer._internal)


class Submission:
    """Copies, dispatches and more copies, to be submitted many times.

    Commands can be submitted only once, so the next run's are recorded while this one runs.
    """

    def __init__(
        self,
        device: Device,
        before: Sequence[Copy],
        launches: Sequence[Launch],
        after: Sequence[Copy],
    ) -> None:
        self._gpu, self._owners = device.wgpu, (before, launches, after)
        self._before, self._after = (
            [(a._internal, start, b._internal, at, size) for a, start, b, at, size in copies]
            for copies in (before, after)
        )
        self._launches = [(p._internal, group._internal, *grid) for p, group, grid in launches]
        self._recorded: Any = None

    def submit(self) -> None:
        commands, self._recorded = self._recorded or self._record(), None
        libf.wgpuQueueSubmit(self._gpu.queue._internal, 1, [commands])
        self._recorded = self._record()

    def _record(self) -> Any:
        encoder = libf.wgpuDeviceCreateCommandEncoder(self._gpu._internal, ffi.NULL)
        encoder = ffi.gc(encoder, lib.wgpuCommandEncoderRelease)
        for copy in self._before:
            lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, *copy)
        compute = lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
        for pipeline, group, across, down in self._launches:
            lib.wgpuComputePassEncoderSetPipeline(compute, pipeline)
            lib.wgpuComputePassEncoderSetBindGroup(compute, 0, group, 0, ffi.NULL)
            lib.wgpuComputePassEncoderDispatchWorkgroups(compute, across, down, 1)
        lib.wgpuComputePassEncoderEnd(compute)
        lib.wgpuComputePassEncoderRelease(compute)
        for copy in self._after:
            lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, *copy)
        commands = libf.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        return ffi.gc(commands, lib.wgpuCommandBufferRelease)


def shader_module(device: Device, source: str) -> Any:
    """Compile WGSL. Ulna's loops all terminate, so wgpu's 64-bit loop counters are disabled."""
    text = ffi.new("char[]", source.encode())
    chain = {"sType": lib.WGPUSType_ShaderSourceWGSL}
    wgsl = ffi.new("WGPUShaderSourceWGSL *", {"chain": chain, "code": (text, len(text) - 1)})
    descriptor = ffi.new("WGPUShaderModuleDescriptor *", [ffi.addressof(wgsl.chain)])
    handle = libf.wgpuDeviceCreateShaderModuleTrusted(
        device.wgpu._internal, descriptor, lib.WGPUShaderRuntimeChecks_BoundsChecks
    )
    return GPUShaderModule("", handle, device.wgpu)


def tick_seconds(device: Device) -> float:
    """How long a tick of the GPU's timestamps is."""
    return float(lib.wgpuQueueGetTimestampPeriod(device.wgpu.queue._internal)) * 1e-9
