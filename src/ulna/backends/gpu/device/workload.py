"""A program on a device.

A submission copies the arguments in, runs every dispatch and copies the results out. The queue runs
submissions in order, so all of a workload's runs can share its working memory.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ulna.backends.gpu.device.adapters import Device
from ulna.backends.gpu.device.native import Launches, tick_seconds
from ulna.backends.gpu.device.tensors import DeviceTensor
from ulna.backends.gpu.heaps import Heap
from ulna.backends.gpu.program import Code, Program
from ulna.backends.interface import Call, KernelTime, Sizes, Workload
from ulna.errors import InputError
from ulna.ir.types import INT64, Array

_UNIFORM_ALIGNMENT = 256
_QUERIES = 4096


class GpuWorkload(Workload):
    def __init__(self, device: Device, program: Program) -> None:
        self.device, self._dispatches = device, program.dispatches
        self._arguments, self._results = program.arguments, program.results
        self._status = program.status
        with device.using():
            self._heaps = [self._allocate(heap) for heap in program.heaps]
            self._launches = Launches(self._bind_all(program))

    def _allocate(self, heap: Heap) -> Any:
        buffer = self.device.buffer(heap.size, "STORAGE|COPY_SRC|COPY_DST", bool(heap.constants))
        for offset, data in heap.constants.items():
            contents = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
            if contents.size:
                spare = -contents.size % 8
                buffer.write_mapped(np.pad(contents, (0, spare)) if spare else contents, offset)
        if heap.constants:
            buffer.unmap()
        return buffer

    def _bind_all(self, program: Program) -> list[tuple[Any, Any, tuple[int, int]]]:
        gpu = self.device.wgpu
        codes = list(dict.fromkeys(dispatch.code for dispatch in program.dispatches))
        constant = {
            dispatch.code: [bool(program.heaps[heap].constants) for heap in dispatch.heaps]
            for dispatch in program.dispatches
        }
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            compiled = pool.map(self._pipeline, codes, map(constant.get, codes))
            pipelines = dict(zip(codes, compiled, strict=True))
        longest = max((len(dispatch.parameters) for dispatch in program.dispatches), default=1)
        stride = longest + -longest % (_UNIFORM_ALIGNMENT // 4)
        table = np.zeros((len(program.dispatches) + 1, stride), np.uint32)
        for row, dispatch in zip(table, program.dispatches, strict=False):
            row[: len(dispatch.parameters)] = dispatch.parameters
        parameters = gpu.create_buffer_with_data(data=table, usage="UNIFORM")
        launches = []
        for number, dispatch in enumerate(program.dispatches):
            pipeline, layout = pipelines[dispatch.code]
            resources = [{"buffer": parameters, "offset": 4 * stride * number, "size": 4 * stride}]
            resources += [{"buffer": self._heaps[heap]} for heap in dispatch.heaps]
            entries = [{"binding": n, "resource": each} for n, each in enumerate(resources)]
            group = gpu.create_bind_group(layout=layout, entries=entries)
            launches.append((pipeline, group, dispatch.code.grid))
        return launches

    def _pipeline(self, code: Code, are_constant: Sequence[bool]) -> tuple[Any, Any]:
        gpu = self.device.wgpu
        kinds = ["uniform", *("read-only-storage" if each else "storage" for each in are_constant)]
        layout = gpu.create_bind_group_layout(
            entries=[
                {"binding": n, "visibility": "COMPUTE", "buffer": {"type": kind}}
                for n, kind in enumerate(kinds)
            ]
        )
        pipeline = gpu.create_compute_pipeline(
            layout=gpu.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": gpu.create_shader_module(code=code.source), "entry_point": "main"},
        )
        return pipeline, layout

    def record(
        self, tensors: Sequence[Any], status: DeviceTensor, compute: Callable[[Any], None] | None
    ) -> Any:
        """The commands of one run on the arguments and then the results."""
        encoder = self.device.wgpu.create_command_encoder()
        for tensor, (heap, offset) in zip(tensors, self._arguments, strict=False):
            encoder.copy_buffer_to_buffer(tensor.source, 0, self._heaps[heap], offset, tensor.size)
        written = list(zip(tensors[len(self._arguments) :], self._results, strict=True))
        if self._status:
            encoder.clear_buffer(self._heaps[self._status[0]], self._status[1], status.size)
            written.append((status, self._status))
        (compute or self._launches.record)(encoder)
        for tensor, (heap, offset) in written:
            for target in tensor.targets:
                encoder.copy_buffer_to_buffer(self._heaps[heap], offset, target, 0, tensor.size)
        return encoder.finish()

    def conclude(self, tensors: Sequence[Any], status: DeviceTensor) -> None:
        """Note that a run was submitted. If it checks indices, wait for it and see."""
        for tensor in tensors[len(self._arguments) :]:
            tensor.is_from_host = False
        if self._status:
            with status.mapped() as words:
                index, size = words.tolist()
            if size:
                raise InputError(f"index {index} is out of range for an axis of {size - 1}")

    def _run_once(self, tensors: Sequence[Any], compute: Callable[[Any], None] | None) -> None:
        status = DeviceTensor(self.device, (2,), INT64)
        with self.device.using():
            self.device.wgpu.queue.submit([self.record(tensors, status, compute)])
        self.conclude(tensors, status)

    def run(self, arguments: Sequence[Array], results: Sequence[Array], sizes: Sizes) -> None:
        self._run_once([*arguments, *results], None)

    def bind(self, arena: Array, sizes: Sizes) -> Call:
        return _BoundCall(self)

    def profile(
        self, arguments: Sequence[Array], results: Sequence[Array], sizes: Sizes
    ) -> Sequence[KernelTime] | None:
        """Each dispatch has a pass of its own, between two of the GPU's timestamps."""
        gpu, count = self.device.wgpu, 2 * len(self._dispatches)
        if "timestamp-query" not in gpu.features or not 0 < count <= _QUERIES:
            return None

        def timed(encoder: Any) -> None:
            for number, (pipeline, group, grid) in enumerate(self._launches.launches):
                ends = {"beginning_of_pass_write_index": 2 * number}
                ends |= {"end_of_pass_write_index": 2 * number + 1, "query_set": queries}
                compute = encoder.begin_compute_pass(timestamp_writes=ends)
                compute.set_pipeline(pipeline)
                compute.set_bind_group(0, group)
                compute.dispatch_workgroups(*grid)
                compute.end()
            encoder.resolve_query_set(queries, 0, count, stamps, 0)

        with self.device.using():
            queries = gpu.create_query_set(type="timestamp", count=count)
            stamps = self.device.buffer(8 * count, "QUERY_RESOLVE|COPY_SRC")
            self._run_once([*arguments, *results], timed)
            ticks = np.frombuffer(gpu.queue.read_buffer(stamps), np.int64).reshape(-1, 2)
        seconds = (ticks[:, 1] - ticks[:, 0]) * tick_seconds(self.device)
        return [
            KernelTime(code.name, layers, float(time), code.multiply_adds, code.numbers)
            for (code, _, _, layers), time in zip(self._dispatches, seconds, strict=True)
        ]


class _BoundCall:
    """Commands can be submitted only once, so the next run's are recorded while this one runs."""

    def __init__(self, workload: GpuWorkload) -> None:
        self._workload = workload
        self._status = DeviceTensor(workload.device, (2,), INT64)
        self._next: tuple[list[tuple[Any, bool]], Any] | None = None

    def __call__(self, tensors: tuple[Any, ...]) -> int:
        workload, device = self._workload, self._workload.device
        ends = [(tensor, tensor.is_from_host) for tensor in tensors]
        with device.using():
            recorded, self._next = self._next, None
            if recorded is None or recorded[0] != ends:
                recorded = ends, workload.record(tensors, self._status, None)
            device.wgpu.queue.submit([recorded[1]])
            self._next = ends, workload.record(tensors, self._status, None)
        workload.conclude(tensors, self._status)
        return 0
