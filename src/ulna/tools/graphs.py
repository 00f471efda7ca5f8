"""A file's graph as a load would see it, and what in it depends on the inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ulna.api import read
from ulna.ir.dims import is_static, static
from ulna.ir.graph import Graph
from ulna.runtime.selection import select
from ulna.runtime.settings import Settings
from ulna.runtime.sources import Location


def with_shapes(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> Graph:
    return select(graph, Settings.parse({"input_shapes": shapes}))


def read_selected(model: Location, options: Mapping[str, Any]) -> Graph:
    """With the `input_shapes` and `outputs` of `options`, and else the file's default shapes."""
    graph = select(read(model), Settings.parse(options))
    return with_shapes(graph, graph.default_shapes)


def batch_of_one(graph: Graph) -> dict[str, tuple[int, ...]]:
    """Shapes for the inputs of which only the first size is open."""
    return {
        name: (1, *static(value.shape[1:]))
        for name, value in graph.inputs.items()
        if not is_static(value.shape) and is_static(value.shape[1:])
    }
