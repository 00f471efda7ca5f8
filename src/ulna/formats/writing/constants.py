"""Fixing the values of inputs, which can settle a structure that would depend on a run."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ulna.errors import InputError, UlnaError, UndecidedError
from ulna.ir.dims import Expr, is_static, static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import rewrite, specialize
from ulna.ir.sizes import sizes_from
from ulna.ir.types import Array, is_float
from ulna.ops.evaluation import evaluate
from ulna.ops.host import Dispatch


def with_constants(graph: Graph, constants: Mapping[str, ArrayLike]) -> Graph:
    """`graph` with some inputs replaced by `constants`, and any structure that those decide."""
    if unknown := [name for name in constants if name not in graph.inputs]:
        raise InputError(f"constants: expected names from {list(graph.inputs)}, but got {unknown}")
    if constants:
        given = {name: _constant(name, graph.inputs[name], x) for name, x in constants.items()}
        arguments = [*{**graph.inputs, **given}.values(), *(s.current for s in graph.states)]
        graph = rewrite(graph, lambda node, uses: None, arguments)
        kept = {name: value for name, value in graph.inputs.items() if name not in given}
        defaults = {name: shape for name, shape in graph.default_shapes.items() if name in kept}
        graph = dataclasses.replace(graph, inputs=kept, default_shapes=defaults)
    return _decided(graph)


def _decided(graph: Graph) -> Graph:
    """`graph` with its `Dispatch` replaced by the graph that it chooses, if that is now known.

    Only the graph's results are rewired, since no node reads a `Dispatch`'s results.
    """
    node = next((node for node in graph.nodes if isinstance(node.op, Dispatch)), None)
    if node is None or (choice := _constant_choice(node)) is None:
        return graph
    chosen = rewrite(choice, lambda node, uses: None, node.inputs)
    new = dict(zip(node.outputs, chosen.results, strict=True))
    decided = dataclasses.replace(
        graph,
        outputs={name: new.get(value, value) for name, value in graph.outputs.items()},
        states=tuple(
            state._replace(next=new.get(state.next, state.next)) for state in graph.states
        ),
        definitions=(*(x for x in graph.definitions if x not in new), *chosen.definitions),
    )
    return _decided(decided)


def _constant(name: str, old: Value, given: ArrayLike) -> Value:
    try:
        numbers = np.asarray(given)
        array = np.broadcast_to(numbers.astype(old.dtype), static(old.shape))
        fits = is_float(old.dtype) or bool(np.all(array == numbers))
    except (TypeError, ValueError, UndecidedError):
        fits = False
    if not fits:
        raise InputError(f"constants: {name!r} is {old.type}, but got {given!r}")
    return Value(old.type, data=array)


class _Evaluator:
    """The host for a choice's guards, which are small computations on the inputs."""

    def run(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        return evaluate(specialize(graph, sizes_from(graph.arguments, arguments)), arguments)

    def define(self, symbol: Expr, size: int) -> None:
        raise UndecidedError(f"the size {symbol} depends on a run")


def _constant_choice(node: Node) -> Graph | None:
    """The graph that a `Dispatch` chooses, if only shapes and constants decide its choice."""
    if not isinstance(node.op, Dispatch) or not all(is_static(x.shape) for x in node.inputs):
        return None
    arrays = [np.zeros(static(x.shape), x.dtype) if x.data is None else x.data for x in node.inputs]
    try:
        choice = node.op.choose(_Evaluator(), arrays)
    except (UlnaError, NotImplementedError):
        return None  # The placeholder zeros made it fail, so the choice depends on the inputs.
    if choice.settings is None or any(node.inputs[n].data is None for n in choice.settings):
        return None
    return choice.graph
