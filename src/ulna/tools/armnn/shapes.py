"""Fixing a graph's dynamic shapes, since Arm NN runs a network at one shape only."""

from __future__ import annotations

from collections.abc import Mapping

from ulna.errors import InputError
from ulna.ir.dims import is_static
from ulna.ir.graph import Graph
from ulna.tools.graphs import batch_of_one, with_shapes

Shapes = Mapping[str, tuple[int, ...]]


def with_fixed_shapes(graph: Graph, given: Shapes) -> tuple[Graph, Shapes]:
    """`graph` at the `given` shapes, the file's defaults, or a batch of 1, in that order."""
    shapes = {**batch_of_one(graph), **graph.default_shapes, **given}
    for name, value in graph.inputs.items():
        if name not in shapes and not is_static(value.shape):
            raise InputError(f"the input {name!r} is {list(value.shape)}: give its shape")
    return with_shapes(graph, shapes), shapes
