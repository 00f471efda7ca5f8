"""The random number generator of a model that has random operators.

The generator is counter-based. Its state is a model state that advances to a new stream after each
run. Within a run the state is only read, so a subgraph can capture it like any other outer value.
Each layer derives its own key from it, and each loop iteration its own stream.
"""

from __future__ import annotations

from dataclasses import replace

from ulna.formats.onnx.messages import ModelProto
from ulna.formats.onnx.structure import all_nodes
from ulna.ir.graph import Graph, State
from ulna.ir.nodes import Value, constant
from ulna.ir.types import UINT64
from ulna.ops.elementwise import cast
from ulna.ops.random import GENERATOR, seeded

DISTRIBUTIONS = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
_DRAWING = {*DISTRIBUTIONS, "Bernoulli", "Multinomial"}
_SCRAMBLE = 0x9E3779B97F4A7C15


def generator_for(model: ModelProto) -> Value | None:
    """The generator's state, or None if no layer can draw random numbers.

    Dropout draws only if it has the training_mode input.
    """
    draws = any(
        node.op_type in _DRAWING or (node.op_type == "Dropout" and len(node.input) > 2)
        for node in all_nodes(model)
    )
    return Value(GENERATOR) if draws else None


def with_generator(graph: Graph, generator: Value | None) -> Graph:
    """`graph` with the generator as a state, if any of its nodes reads the generator."""
    if generator is None or generator not in graph.readers:
        return graph
    following = generator + constant([0, 1, 0], UINT64)
    state = State("random", generator, following, seeded(None))
    return replace(graph, states=(state,), random_states=(state.name,))


def for_iteration(generator: Value | None, count: Value) -> Value | None:
    if generator is None:
        return None
    return generator * constant([1, _SCRAMBLE, 1], UINT64) + _only(1) * cast(count, UINT64)


def for_layer(generator: Value, serial: int, seed: int | None) -> Value:
    """The state for one layer. The key is `seed`, or else differs for each layer and model."""
    if seed is None:
        return generator + _only(2) * (serial * _SCRAMBLE % 2**64)
    return generator * (1 - _only(2)) + _only(2) * seed


def _only(position: int) -> Value:
    return constant([int(n == position) for n in range(3)], UINT64)
