"""A whole graph: its inputs, its outputs and its states."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ulna.errors import UnsupportedError
from ulna.ir.dims import is_static
from ulna.ir.graph import Graph, State
from ulna.ir.nodes import Node, Value, constant, origin
from ulna.ir.types import BOOL, INT8, INT32, INT64, TensorType, is_float
from ulna.ops.elementwise import cast
from ulna.tosa.mapping.mapper import Mapper, Operator, Refused, held_dtype, held_offset
from ulna.tosa.tensors import MOST_AXES, name_of


def map_graph(graph: Graph, exact: bool = False) -> Graph:
    """A lowered graph in TOSA's operators, with `Refused` nodes where it has none.

    Unsigned ends keep their bytes. Ends of int64 are int32, unless they are sums of 48 bits.
    """
    mapper = Mapper(exact)
    inputs = {name: _input(mapper, name, value) for name, value in graph.inputs.items()}
    variables = [_variables(mapper, state) for state in graph.states]
    for node in graph.nodes:
        mapper.visit(node)
    states = [
        State(f"{state.name}.{n}" if n else state.name, current, after, np.asarray(initial.data))
        for state, parts in zip(graph.states, variables, strict=True)
        for n, (current, after, initial) in enumerate(
            zip(parts, _parts(mapper, state.next), _initial_parts(mapper, state), strict=True)
        )
    ]
    outputs = {name: _output(mapper, value) for name, value in graph.outputs.items()}
    # An input is known to be unsigned by its RESCALE, which stays even if nothing reads it.
    kept = tuple(mapper[value] for value in graph.inputs.values() if held_offset(value.dtype))
    return Graph(inputs, outputs, tuple(states), definitions=kept)


def refusals(graph: Graph) -> Iterator[tuple[Node, str]]:
    """What has no mapping in a mapped graph and its bodies, and why; the best reasons first."""
    for node in sorted(graph.nodes, key=lambda node: getattr(node.op, "is_for_width", False)):
        if isinstance(node.op, Refused):
            yield node, node.op.reason
        elif (rank := max(value.rank for value in node.inputs + node.outputs)) > MOST_AXES:
            yield node, f"it needs {rank} axes, and TOSA has {MOST_AXES}"
        for body in node.op.bodies if isinstance(node.op, Operator) else ():
            yield from refusals(body)


def _input(mapper: Mapper, name: str, value: Value) -> Value:
    dtype, offset = held_dtype(value.dtype), held_offset(value.dtype)
    if not is_static(value.shape):
        raise UnsupportedError(
            f"TOSA needs every size, but the input {name!r} is {list(value.shape)}: "
            "give its shape with `input_shapes`"
        )
    if 0 in value.shape or name_of(dtype).islower():
        raise UnsupportedError(f"TOSA has no tensor of {value.type}, which the input {name!r} is")
    if not offset:
        return mapper.bind(value)
    given = Value(TensorType(value.shape, dtype))
    mapper.bind(value, mapper.rescale(given, dtype, zeros=(offset, 0), input_unsigned=True))
    return given


def _result(mapper: Mapper, value: Value) -> Value:
    """`value` as TOSA holds it, or else a refusal in the name of the layer that gives it."""
    try:
        held = mapper[value]
        if 0 in held.shape or name_of(held.dtype).islower():
            raise UnsupportedError(f"TOSA has no tensor of {value.type}")
    except UnsupportedError as error:
        with origin(*value.node.origin if value.node else ()):
            (held,) = mapper.refuse(error, [value], [value])
    return held


def _output(mapper: Mapper, value: Value) -> Value:
    held = mapper.accumulator(value)
    if held.dtype == INT64 and held.node and held.node.inputs[0].dtype != INT64:
        return held
    held = _result(mapper, value)
    if offset := held_offset(value.dtype):
        return mapper.rescale(held, held.dtype, zeros=(0, offset), output_unsigned=True)
    return held


def _byte_count(value: Value) -> int:
    """TOSA's only integer variables are bytes, so other integers take several. Floats take 0."""
    dtype = held_dtype(value.dtype)
    return 0 if is_float(dtype) or dtype == INT8 else dtype.itemsize


def _variables(mapper: Mapper, state: State) -> list[Value]:
    current, count = state.current, _byte_count(state.current)
    if not count:
        return [mapper.bind(current)]
    parts = [mapper.bind(Value(TensorType(current.shape, INT8))) for _ in range(count)]
    first, *others = ((cast(part, INT32) & 255) << 8 * n for n, part in enumerate(parts))
    for other in others:
        first |= other
    mapper.bind(current, mapper[cast(first, held_dtype(current.dtype))])
    return parts


def _parts(mapper: Mapper, value: Value) -> list[Value]:
    held, count = _result(mapper, value), _byte_count(value)
    if value.dtype == BOOL:
        return [mapper[cast(held, INT8)]]
    return [mapper[cast(cast(held, INT32) >> 8 * n, INT8)] for n in range(count)] or [held]


def _initial_parts(mapper: Mapper, state: State) -> list[Value]:
    return _parts(mapper, constant(state.initial, state.current.dtype))
