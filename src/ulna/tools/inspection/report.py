"""Collecting a model's layers, multiply-adds, memory use and placement."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence

from ulna.ir.dims import is_static
from ulna.ir.graph import Graph
from ulna.ops.multiply_adds import layer_multiply_adds
from ulna.runtime.executing.runner import MemoryUse
from ulna.runtime.model import Model
from ulna.runtime.signature import TensorInfo
from ulna.tools.outputs.formatting import format_type


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """One layer. `reason` is why the preferred backends declined it, if they did."""

    index: int
    name: str
    operator: str
    outputs: dict[str, str]
    multiply_adds: int | None
    backend: str
    reason: str | None


@dataclasses.dataclass(frozen=True)
class OperatorReport:
    operator: str
    layers: int
    multiply_adds: int
    backends: dict[str, int]


@dataclasses.dataclass(frozen=True)
class Inspection:
    """A layer's `multiply_adds` is None if dynamic sizes or data decide it; totals omit those."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    states: list[TensorInfo]
    default_shapes: dict[str, tuple[int, ...]]
    multiply_adds: int
    memory: MemoryUse | None
    operators: list[OperatorReport]
    layers: list[LayerReport]
    devices: dict[str, str]


def inspect_model(model: Model, graph: Graph) -> Inspection:
    """Report on `model`. `graph` is the graph that it was compiled from, at its default shapes."""
    counts = layer_multiply_adds(graph)
    types = {name: format_type(value.dtype, value.shape) for name, value in graph.tensors.items()}
    layers = [
        LayerReport(
            layer.index,
            layer.name,
            layer.operator,
            {name: types[name] for name in layer.outputs if name in types},
            counts.get(layer.index, 0),
            place.backend,
            place.reason,
        )
        for layer, place in zip(model.layers, model.placement, strict=True)
    ]
    is_fixed = all(is_static(value.shape) for value in graph.inputs.values())
    return Inspection(
        model.inputs,
        model.outputs,
        [TensorInfo.of(state.name, state.current.type) for state in graph.states],
        dict(model.default_shapes),
        _total(layers),
        model.memory if is_fixed else None,
        _by_operator(layers),
        layers,
        model.devices,
    )


def _total(layers: Sequence[LayerReport]) -> int:
    return sum(layer.multiply_adds or 0 for layer in layers)


def _by_operator(layers: Sequence[LayerReport]) -> list[OperatorReport]:
    kinds: dict[str, list[LayerReport]] = defaultdict(list)
    for layer in layers:
        kinds[layer.operator].append(layer)
    facts = (
        OperatorReport(
            operator, len(uses), _total(uses), dict(Counter(use.backend for use in uses))
        )
        for operator, uses in kinds.items()
    )
    return sorted(facts, key=lambda one: (-one.multiply_adds, -one.layers, one.operator))
