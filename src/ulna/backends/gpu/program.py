"""A graph as a list of dispatches. Nothing here needs a device."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ulna.backends.codegen.buffers import Buffer, BufferView
from ulna.backends.codegen.fusion import fuse
from ulna.backends.codegen.kernel_key import kernel_key
from ulna.backends.codegen.statements import Fusion, PaddingFill, Statement
from ulna.backends.gpu.anchors import Depthwise, Gemm, Normalize
from ulna.backends.gpu.heaps import Heap, Heaps
from ulna.backends.gpu.kernels.depthwise import depthwise_kernel
from ulna.backends.gpu.kernels.gemm import GemmKernel
from ulna.backends.gpu.kernels.kernel import Kernel
from ulna.backends.gpu.kernels.loops import border_kernel, loop_kernel
from ulna.backends.gpu.kernels.ordered import cumulative_kernel, scatter_kernel, sort_kernel
from ulna.backends.gpu.kernels.rows import rows_kernel
from ulna.backends.gpu.limits import Limits
from ulna.backends.gpu.lowering import lower_for_gpu
from ulna.backends.gpu.wgsl.function import Home, IndexCheck, Shader
from ulna.ir.graph import Graph
from ulna.ir.nodes import Layer
from ulna.ir.types import INT64, TensorType
from ulna.ops.indexing import ArgSort, Scatter
from ulna.ops.reduction import Cumulative


class Code(NamedTuple):
    """A shader. `bindings` says which of a dispatch's own heaps each binding after the first is."""

    name: str
    source: str
    grid: tuple[int, int]
    bindings: tuple[int, ...]
    multiply_adds: int
    numbers: str


class Dispatch(NamedTuple):
    code: Code
    heaps: list[int]
    parameters: list[int]
    layers: tuple[Layer, ...]


@dataclass
class DispatchList:
    """Ends are a heap and an offset. `status` has a bad index and its check's number from 1."""

    dispatches: list[Dispatch]
    heaps: list[Heap]
    arguments: list[tuple[int, int]]
    results: list[tuple[int, int]]
    status: tuple[int, int] | None
    index_checks: list[IndexCheck]


def build_program(
    graph: Graph, limits: Limits, in_float16: bool, uploaded: Mapping[bytes, Heap]
) -> DispatchList:
    graph = lower_for_gpu(graph, in_float16)
    arguments, results = (
        [Buffer(v.type).view for v in vs] for vs in (graph.arguments, graph.results)
    )
    status = Buffer(TensorType((2,), INT64)).view
    steps = fuse(graph, arguments, results)
    described = [_describe(step) for step in steps]
    touched = [[status, *arguments], *(places for _, places in described), [status, *results]]
    uses = [[place.buffer for place in each] for each in touched]
    heaps = Heaps(uses, limits.binding_bytes, uploaded)
    made: dict[Hashable, Code] = {}
    checks: list[IndexCheck] = []
    dispatches = []
    for step, (key, places) in zip(steps, described, strict=True):
        homes, numbers, parameters = _homes([*places, status], heaps)
        key = (key, *homes.values())
        if (code := made.get(key)) is None:
            earlier_checks = len(checks)
            code = _generate(Shader(homes, status, limits, checks), step)
            # A shader that checks indices has its own layers' check numbers built in.
            if len(checks) == earlier_checks:
                made[key] = code
        layers = step.layers if isinstance(step, Fusion) else step.node.origin  # type: ignore[union-attr]
        dispatches.append(Dispatch(code, [numbers[n] for n in code.bindings], parameters, layers))
    return DispatchList(
        dispatches,
        heaps.heaps,
        [heaps.spots[place.buffer] for place in arguments],
        [heaps.spots[place.buffer] for place in results],
        heaps.spots[status.buffer] if checks else None,
        checks,
    )


def _describe(step: Statement) -> tuple[Hashable, list[BufferView]]:
    """What decides a step's shader, and the places that it may touch."""
    if isinstance(step, PaddingFill):
        return (step.node.op, step.node.inputs[0].type), [step.view]
    assert isinstance(step, Fusion)
    return kernel_key(step)


def _homes(
    places: Sequence[BufferView], heaps: Heaps
) -> tuple[dict[BufferView, Home], list[int], list[int]]:
    """Each place as a shader sees it, the heaps that they are in, and the shader's parameters."""
    homes: dict[BufferView, Home] = {}
    numbers: dict[int, int] = {}
    parameters = [0]
    for place in dict.fromkeys(places):
        buffer = place.buffer
        heap, offset = heaps.spots[buffer]
        unit, skew = divmod(offset + int(place.origin) * buffer.type.dtype.itemsize, 16)
        own = numbers.setdefault(heap, len(numbers))
        homes[place] = Home(own, buffer.data is not None, len(parameters), skew)
        parameters.append(unit)
    return homes, list(numbers), parameters


def _generate(shader: Shader, step: Statement) -> Code:
    name, main, multiply_adds, numbers = _kernel(shader, step)
    source = main.close()
    bindings = tuple(heap for heap, _ in shader.views)
    return Code(name, source, main.grid, bindings, multiply_adds, numbers)


def _kernel(shader: Shader, step: Statement) -> Kernel:
    if isinstance(step, PaddingFill):
        return border_kernel(shader, step)
    assert isinstance(step, Fusion)
    if (node := step.anchor) is None:
        return loop_kernel(shader, step)
    op = node.op
    if isinstance(op, Gemm):
        return GemmKernel(shader, step, node, op).kernel()
    if isinstance(op, Depthwise):
        return depthwise_kernel(shader, step, node, op)
    if isinstance(op, Normalize):
        return rows_kernel(shader, step, op, *node.inputs)
    if isinstance(op, Scatter):
        return scatter_kernel(shader, step, node, op)
    if isinstance(op, Cumulative):
        return cumulative_kernel(shader, step, node, op)
    assert isinstance(op, ArgSort)
    return sort_kernel(shader, step, node, op)
