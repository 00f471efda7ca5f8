"""The IR verifier: checks that every value is defined and every node has the right types."""

from ulna.errors import ModelError
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value
from ulna.ir.rewrite import map_parameters


def verify(graph: Graph) -> Graph:
    """Return `graph`, or raise a `ModelError` that says what is wrong with it."""
    defined = set(graph.arguments)
    if len(defined) != len(graph.arguments):
        raise ModelError("one tensor is given as two inputs")
    for node in graph.nodes:
        for value in node.inputs:
            _check_defined(value, defined, f"an operand of {node.op.name}")
        again = node.op.apply(node.inputs, [value.quantization for value in node.outputs])
        if [v.type for v in again.outputs] != [v.type for v in node.outputs]:
            raise ModelError(f"{node} should be {again}")
        map_parameters(node.op, Graph, verify)
        defined.update(node.outputs)
    for value in graph.results:
        _check_defined(value, defined, "an output")
    for state in graph.states:
        # A size that is a symbol may change from one run to the next.
        pairs = zip(state.current.shape, state.next.shape, strict=False)
        shape = tuple(old if isinstance(old, int) else new for old, new in pairs)
        if (
            state.current.rank != len(shape)
            or state.current.type.with_shape(shape) != state.next.type
        ):
            raise ModelError(
                f"the state {state.name!r} is {state.current.type}, but is set to {state.next.type}"
            )
    return graph


def _check_defined(value: Value, defined: set[Value], role: str) -> None:
    if value.data is None:
        if value not in defined:
            raise ModelError(f"{role}, {value.type}, is neither an input nor computed")
    elif (value.data.shape, value.data.dtype) != (value.shape, value.dtype):
        raise ModelError(f"{role} is {value.type}, but holds {value.data.dtype}{value.data.shape}")
