"""A program's dispatches, compiled and bound to its heaps."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from ulna.backends.gpu.device.adapters import Device
from ulna.backends.gpu.device.native import Launch, shader_module
from ulna.backends.gpu.program import Code, DispatchList

_UNIFORM_ALIGNMENT = 256


def launches_of(device: Device, program: DispatchList) -> list[Launch]:
    gpu, dispatches = device.wgpu, program.dispatches
    constant = {
        dispatch.code: [program.heaps[heap].is_constant for heap in dispatch.heaps]
        for dispatch in dispatches
    }
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = pool.map(partial(_pipeline, device), constant, constant.values())
        pipelines = dict(zip(constant, compiled, strict=True))
    longest = max((len(dispatch.parameters) for dispatch in dispatches), default=1)
    stride = longest + -longest % (_UNIFORM_ALIGNMENT // 4)
    table = np.zeros((len(dispatches) + 1, stride), np.uint32)
    for row, dispatch in zip(table, dispatches, strict=False):
        row[: len(dispatch.parameters)] = dispatch.parameters
    parameters = gpu.create_buffer_with_data(data=table, usage="UNIFORM")
    launches = []
    for number, dispatch in enumerate(dispatches):
        pipeline, layout = pipelines[dispatch.code]
        resources = [{"buffer": parameters, "offset": 4 * stride * number, "size": 4 * stride}]
        resources += [{"buffer": program.heaps[heap].buffer} for heap in dispatch.heaps]
        entries = [{"binding": n, "resource": each} for n, each in enumerate(resources)]
        group = gpu.create_bind_group(layout=layout, entries=entries)
        launches.append(Launch(pipeline, group, dispatch.code.grid))
    return launches


def _pipeline(device: Device, code: Code, are_constant: Sequence[bool]) -> tuple[Any, Any]:
    gpu = device.wgpu
    kinds = ["uniform", *("read-only-storage" if each else "storage" for each in are_constant)]
    layout = gpu.create_bind_group_layout(
        entries=[
            {"binding": n, "visibility": "COMPUTE", "buffer": {"type": kind}}
            for n, kind in enumerate(kinds)
        ]
    )
    pipeline = gpu.create_compute_pipeline(
        layout=gpu.create_pipeline_layout(bind_group_layouts=[layout]),
        compute={"module": shader_module(device, code.source), "entry_point": "main"},
    )
    return pipeline, layout
