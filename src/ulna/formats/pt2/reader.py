"""From a whole `.pt2` archive to a graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.pt2.archive import Archive
from ulna.formats.pt2.guards import Guards
from ulna.formats.pt2.program import STORED_INPUTS, Name, Program, parse_program
from ulna.formats.pt2.scope import NOT_REAL, Scope
from ulna.formats.pt2.sizes import Sizes
from ulna.ir.conditions import require
from ulna.ir.dims import Expr, bounds
from ulna.ir.graph import Graph, State
from ulna.ir.nodes import Value, constant
from ulna.ir.types import BOOL, FLOAT64, INT64, TensorType
from ulna.ops.assumptions import Assume
from ulna.ops.elementwise import as_value, cast
from ulna.ops.host import collect_definitions, define_sizes
from ulna.ops.host_flow import needed_definitions
from ulna.ops.movement import broadcast_to

_STATE_OUTPUTS = ("buffer_mutation", "parameter_mutation")


def read_archive(data: bytes) -> Graph:
    program = parse_program(Archive(data))
    sizes = Sizes(program.ranges)
    changed = {role.target for role in program.output_roles if role.kind in _STATE_OUTPUTS}
    require(changed <= program.weights.keys(), "the program changes a buffer that it lacks")
    stored = {
        name: Value(TensorType(x.shape, x.dtype)) if name in changed else constant(x)
        for name, x in program.weights.items()
    }
    with collect_definitions() as definitions:
        inputs, arguments = _arguments(program, sizes, stored)
        given = [
            (item.text if isinstance(item, Name) else "", argument)
            for item, role, argument in zip(
                program.body.inputs, program.input_roles, arguments, strict=True
            )
            if role.kind not in STORED_INPUTS
        ]
        sizes.margins += Guards(given, program.argument_names).margins_of(program.guards)
        scope = Scope(program.body, sizes, program.default_dtype, arguments)
        results = scope.translate(makes_layers=True)
    outputs, states = _results(program, results, stored)
    first = next(iter(outputs))
    for margin, rule in dict(sizes.margins).items():
        if bounds(margin)[0] < 0:
            outputs[first] = Assume(margin, rule)(outputs[first])
    tensors = {name: x for name, x in scope.values.items() if name in program.body.tensors}
    ends = [*outputs.values(), *(state.next for state in states)]
    return Graph(
        inputs,
        outputs,
        states,
        needed_definitions(definitions, ends),
        tuple(scope.layers),
        {name: x for name, x in tensors.items() if isinstance(x, Value)} | outputs,
        metadata={
            "format": "pt2",
            "producer": "pytorch",
            "producer_version": program.torch_version,
            "example_shapes": dict(program.example_shapes),
        },
    )


def _arguments(
    program: Program, sizes: Sizes, stored: Mapping[str, Value]
) -> tuple[dict[str, Value], list[Any]]:
    """The model's inputs by name, and the value of each input of the program's graph."""
    body = program.body
    pairs = list(zip(body.inputs, program.input_roles, strict=True))
    given = [x.text for x, role in pairs if role.kind == "user_input" and isinstance(x, Name)]
    shapes = sizes.declare_inputs({n: body.tensors[n].sizes for n in given if n in body.tensors})
    inputs: dict[str, Value] = {}
    arguments: list[Any] = []
    for item, role in pairs:
        if role.kind in STORED_INPUTS:
            arguments.append(stored[role.target])
        elif role.kind not in ("user_input", "constant_input"):
            raise UnsupportedError(f"the program has an input of the kind {role.kind!r}")
        elif not isinstance(item, Name):
            # Its value is built into the graph.
            arguments.append(item)
        elif (name := item.text) in shapes:
            if (dtype := body.tensors[name].dtype) is None:
                raise UnsupportedError(f"the input {name!r}: {NOT_REAL}")
            inputs[name] = Value(TensorType(shapes[name], dtype))
            arguments.append(inputs[name])
        elif name in body.sizes:
            # An integer is an input only if the tensors' shapes do not imply it.
            if (size := sizes.find(formula := body.sizes[name])) is None:
                inputs[name], low = Value(TensorType((), INT64)), sizes.least(formula)
                (size,) = define_sizes(inputs[name], -math.inf if low is None else low)
                sizes.learn(formula, size)
            arguments.append(size)
        else:
            raise UnsupportedError(f"the input {name!r} is neither a tensor nor an integer")
    return inputs, arguments


def _results(
    program: Program, results: Sequence[Any], stored: Mapping[str, Value]
) -> tuple[dict[str, Value], tuple[State, ...]]:
    """A buffer that the program changes is a state. A changed input is a further, last output."""
    outputs: dict[str, Value] = {}
    updated: dict[str, Value] = {}
    states: dict[str, State] = {}
    for item, role, result in zip(program.body.outputs, program.output_roles, results, strict=True):
        if result is None:
            continue
        value = _as_tensor(result)
        if role.kind in _STATE_OUTPUTS:
            current, initial = stored[role.target], program.weights[role.target]
            following = broadcast_to(cast(value, current.dtype), current.shape)
            states[role.target] = State(role.target, current, following, initial)
        elif role.kind == "user_input_mutation":
            updated[f"{role.target}.updated"] = value
        elif role.kind in ("user_output", "loss_output"):
            name = item.text if isinstance(item, Name) else "constant"
            outputs[f"{name}.{len(outputs)}" if name in outputs else name] = value
        else:
            raise UnsupportedError(f"the program has an output of the kind {role.kind!r}")
    changed = {role.target for role in program.output_roles if role.kind in _STATE_OUTPUTS}
    require(changed == states.keys(), "the program gives no value for a buffer that it changes")
    if not (outputs or updated):
        raise ModelError("the program has no outputs")
    return outputs | updated, tuple(states.values())


def _as_tensor(result: Any) -> Value:
    if not isinstance(result, Value | Expr | int | float):
        raise UnsupportedError(f"an output of the program is {result!r:.60}, and not a tensor")
    kind = type(result)
    return as_value(result, BOOL if kind is bool else FLOAT64 if kind is float else INT64)
