"""A program on a device.

A submission copies the arguments in, runs every dispatch and copies the results out. The queue runs
submissions in order, so all of a workload's runs can share its working memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.backends.gpu.device.adapters import Device
from ulna.backends.gpu.device.launches import launches_of
from ulna.backends.gpu.device.native import Copy, Submission, tick_seconds
from ulna.backends.gpu.device.tensors import DeviceTensor
from ulna.backends.gpu.heaps import Heap
from ulna.backends.gpu.program import DispatchList
from ulna.backends.interface import Call, KernelTime, Sizes, Workload
from ulna.errors import IndexRangeError
from ulna.ir.types import INT64, Array

_QUERIES = 4096


class GpuWorkload(Workload):
    def __init__(self, device: Device, program: DispatchList) -> None:
        self._device, self._program = device, program
        new = [heap for heap in program.heaps if heap.buffer is None]
        self.held_bytes = sum(heap.size for heap in new)
        with device.using():
            for heap in new:
                _allocate(device, heap)
            self._launches = launches_of(device, program)
            self._clear_status = device.buffer(16, "COPY_SRC")

    def run(self, arguments: Sequence[Array], results: Sequence[Array], sizes: Sizes) -> None:
        self._new_call()((*arguments, *results))

    def bind(self, arena: Array, sizes: Sizes) -> Call:
        return self._new_call()

    def _new_call(self) -> Call:
        status = DeviceTensor(self._device, (2,), INT64)
        latest: tuple[list[tuple[DeviceTensor, bool]], Submission] | None = None

        def call(tensors: tuple[Any, ...]) -> int:
            nonlocal latest
            ends = [(tensor, tensor.is_from_host) for tensor in tensors]
            with self._device.using():
                if latest is None or latest[0] != ends:
                    before, after = self._copies(tensors, status)
                    latest = ends, Submission(self._device, before, self._launches, after)
                latest[1].submit()
            self._conclude(tensors, status)
            return 0

        return call

    def _copies(
        self, tensors: Sequence[Any], status: DeviceTensor
    ) -> tuple[list[Copy], list[Copy]]:
        """The copies before the dispatches (arguments) and after them (results)."""
        program, count = self._program, len(self._program.arguments)
        given = zip(tensors[:count], program.arguments, strict=True)
        read = [(tensor.source, tensor.size, location) for tensor, location in given]
        written = list(zip(tensors[count:], program.results, strict=True))
        if program.status:
            read.append((self._clear_status, status.size, program.status))
            written.append((status, program.status))
        buffers = [heap.buffer for heap in program.heaps]
        before = [Copy(source, 0, buffers[heap], at, size) for source, size, (heap, at) in read]
        after = [
            Copy(buffers[heap], at, target, 0, tensor.size)
            for tensor, (heap, at) in written
            for target in tensor.targets
        ]
        return before, after

    def _conclude(self, tensors: Sequence[Any], status: DeviceTensor) -> None:
        """Record that a run was submitted. If it checks indices, wait and raise on a bad one."""
        for tensor in tensors[len(self._program.arguments) :]:
            tensor.is_from_host = False
        if self._program.status:
            with status.mapped() as words:
                index, check = words.tolist()
            if check:
                raise IndexRangeError(index, *self._program.index_checks[check - 1])

    def profile(
        self, arguments: Sequence[Array], results: Sequence[Array], sizes: Sizes
    ) -> Sequence[KernelTime] | None:
        """Each dispatch has a pass of its own, between two of the GPU's timestamps."""
        gpu, count = self._device.wgpu, 2 * len(self._launches)
        if "timestamp-query" not in gpu.features or not 0 < count <= _QUERIES:
            return None
        tensors, status = [*arguments, *results], DeviceTensor(self._device, (2,), INT64)
        with self._device.using():
            queries = gpu.create_query_set(type="timestamp", count=count)
            stamps = self._device.buffer(8 * count, "QUERY_RESOLVE|COPY_SRC")
            encoder, (before, after) = gpu.create_command_encoder(), self._copies(tensors, status)
            for copy in before:
                encoder.copy_buffer_to_buffer(*copy)
            for number, (pipeline, group, grid) in enumerate(self._launches):
                ends = {"beginning_of_pass_write_index": 2 * number}
                ends |= {"end_of_pass_write_index": 2 * number + 1, "query_set": queries}
                compute = encoder.begin_compute_pass(timestamp_writes=ends)
                compute.set_pipeline(pipeline)
                compute.set_bind_group(0, group)
                compute.dispatch_workgroups(*grid)
                compute.end()
            encoder.resolve_query_set(queries, 0, count, stamps, 0)
            for copy in after:
                encoder.copy_buffer_to_buffer(*copy)
            gpu.queue.submit([encoder.finish()])
            ticks = np.frombuffer(gpu.queue.read_buffer(stamps), np.int64).reshape(-1, 2)
        self._conclude(tensors, status)
        seconds = (ticks[:, 1] - ticks[:, 0]) * tick_seconds(self._device)
        return [
            KernelTime(code.name, layers, float(time), code.multiply_adds, code.numbers)
            for (code, _, _, layers), time in zip(self._program.dispatches, seconds, strict=True)
        ]


def _allocate(device: Device, heap: Heap) -> None:
    buffer = device.buffer(heap.size, "STORAGE|COPY_SRC|COPY_DST", mapped=heap.is_constant)
    while heap.pending:
        offset, contents = heap.pending.pop()
        if contents.size:
            spare = -contents.size % 8
            buffer.write_mapped(np.pad(contents, (0, spare)) if spare else contents, offset)
    if heap.is_constant:
        buffer.unmap()
    heap.buffer = buffer
