"""IF, WHILE and composites.

A branch or loop is compiled with the rest of the graph if its shapes are the same on every path and
in every iteration. Otherwise it becomes a host operator, and Python runs its bodies.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ulna.errors import UnsupportedError
from ulna.formats.tflite import options as tables
from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.registry import builtin
from ulna.formats.tflite.subgraphs import convert_subgraph
from ulna.formats.tflite.variables import Variables
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, fresh_symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value
from ulna.ir.types import BOOL, TensorType
from ulna.ops.control import If, While
from ulna.ops.host import collect_definitions
from ulna.ops.host_flow import HostIf, HostWhile, covering_type, needed_definitions
from ulna.ops.known import known
from ulna.ops.movement import reshape


class _Body(NamedTuple):
    """A converted body: its results, the variables that it uses, and the sizes that it defines."""

    results: list[Any]
    variables: Variables
    definitions: list[Value]

    def graph(self, arguments: list[Value], results: list[Value]) -> Graph:
        definitions = needed_definitions(self.definitions, results)
        return replace(Graph.between(arguments, results), definitions=definitions)

    def entering(self, shared: dict[str, Value]) -> list[Value]:
        return [self.variables.on_entry[name] for name in shared]

    def leaving(self, shared: dict[str, Value]) -> list[Value]:
        return [self.variables.current[name] for name in shared]


def _convert_body(
    context: OperatorContext,
    subgraph: int,
    arguments: Sequence[Any],
    variable_types: dict[str, TensorType] | None = None,
) -> _Body:
    """Convert a body. `variable_types` has the types of variables whose shapes change in a loop."""
    variables = Variables(context.scope.variables, variable_types)
    with collect_definitions() as definitions:
        results = convert_subgraph(context.scope.inner(subgraph, variables), arguments)
    return _Body(results, variables, definitions)


def _shared_variables(context: OperatorContext, *bodies: _Body) -> dict[str, Value]:
    """The outer values of the variables that any of `bodies` uses.

    Each body is made to take all of them, so that the bodies have the same arguments.
    """
    names = [name for body in bodies for name in body.variables.current]
    for body in bodies:
        for name in names:
            body.variables.get(name)
    return {name: context.scope.variables.current[name] for name in names}


def _is_inlined(operand: Any) -> bool:
    """Whether the operand is a resource handle or a constant, and so needs no argument."""
    return isinstance(operand, str) or operand.data is not None


def _tensors(items: Sequence[Any]) -> list[Value]:
    if not all(isinstance(item, Value) for item in items):
        raise UnsupportedError("it cannot choose between resources")
    return list(items)


def _condition(items: Sequence[Any]) -> Value:
    require(len(items) == 1 and _tensors(items)[0].dtype == BOOL, "the condition must be one bool")
    return reshape(items[0], ())


@builtin("STABLEHLO_COMPOSITE", takes_resources=True)
def composite(context: OperatorContext, *operands: Any) -> Sequence[Value]:
    index = context.options(tables.StableHLOCompositeOptions).decomposition_subgraph_index
    return convert_subgraph(context.scope.inner(index, context.scope.variables), operands)


@builtin("IF", takes_resources=True)
def if_(context: OperatorContext, condition: Any, *operands: Any) -> Sequence[Value]:
    options, flag = context.options(tables.IfOptions), _condition([condition])
    indices = options.then_subgraph_index, options.else_subgraph_index
    if (decided := known(flag)) is not None:
        return convert_subgraph(
            context.scope.inner(indices[not decided], context.scope.variables), operands
        )
    passed = {x: Value(x.type) for x in operands if not _is_inlined(x)}
    branches = [
        _convert_body(context, index, [passed.get(x, x) for x in operands]) for index in indices
    ]
    shared = _shared_variables(context, *branches)
    then, otherwise = (
        b.graph([*b.entering(shared), *passed.values()], b.leaving(shared) + _tensors(b.results))
        for b in branches
    )
    first, second = ([value.type for value in graph.results] for graph in (then, otherwise))
    require(len(first) == len(second), "the branches give different numbers of results")
    op: If | HostIf = If(then, otherwise)
    # One branch's constraints on shapes need not hold when the other branch runs.
    if first != second or any(b.definitions or b.conditions for b in (then, otherwise)):
        types = (covering_type(a, b, set()) for a, b in zip(first, second, strict=True))
        op = HostIf(tuple(types), then, otherwise)
    return _assign_variables(context, op.apply([flag, *shared.values(), *passed]).outputs, shared)


def _assign_variables(
    context: OperatorContext, results: Sequence[Value], shared: dict[str, Value]
) -> list[Value]:
    """Assign the leading results to the variables in `shared`, and return the rest."""
    context.scope.variables.current.update(zip(shared, results, strict=False))
    return list(results[len(shared) :])


@builtin("WHILE", takes_resources=True)
def while_(context: OperatorContext, *operands: Any) -> Sequence[Value]:
    options = context.options(tables.WhileOptions)
    table = context.scope.file.subgraph(options.body_subgraph_index)
    require(
        len(table.inputs) == len(table.outputs) == len(operands),
        "the body must have an input and an output for each operand",
    )
    ends = zip(table.inputs, table.outputs, strict=True)
    carried = [n for n, (before, after) in enumerate(ends) if before != after]
    passed = [n for n, x in enumerate(operands) if n not in carried and not _is_inlined(x)]
    types = [x.type for x in _tensors([operands[n] for n in carried + passed])]
    dynamic_dims: set[Dim] = set()
    variable_types: dict[str, TensorType] = {}
    # Convert the body again, with more dynamic dimensions, until its shapes reach a fixed point.
    while True:
        arguments = dict(zip(carried + passed, map(Value, types), strict=True))
        inside = [arguments.get(n, x) for n, x in enumerate(operands)]
        step = _convert_body(context, options.body_subgraph_index, inside, variable_types)
        following = _tensors([step.results[n] for n in carried])
        wider = [
            covering_type(a, b.type, dynamic_dims) for a, b in zip(types, following, strict=False)
        ]
        entered = {name: value.type for name, value in step.variables.on_entry.items()}
        variable_types = {
            n: covering_type(type, step.variables.current[n].type, dynamic_dims)
            for n, type in entered.items()
        }
        if wider == types[: len(carried)] and variable_types == entered:
            break
        types[: len(carried)] = wider
    test = _convert_body(context, options.cond_subgraph_index, inside, variable_types)
    shared = _shared_variables(context, step, test)
    if test.variables.current != test.variables.on_entry:
        raise UnsupportedError("its condition cannot change a variable")
    condition = test.graph(
        [*test.entering(shared), *arguments.values()], [_condition(test.results)]
    )
    body = step.graph(
        [*step.entering(shared), *arguments.values()], step.leaving(shared) + following
    )
    op: While | HostWhile = While(condition, body)
    if dynamic_dims or condition.definitions or body.definitions:
        last = (
            _with_fresh_sizes(x.type, dynamic_dims) for x in body.arguments[: len(body.results)]
        )
        op = HostWhile(tuple(last), condition, body)
    given = [*shared.values(), *(operands[n] for n in arguments)]
    results = _assign_variables(context, op.apply(given).outputs, shared)
    changed = dict(zip(carried, results, strict=False))
    return [changed.get(n, x) for n, x in enumerate(operands)]


def _with_fresh_sizes(type: TensorType, dynamic_dims: set[Dim]) -> TensorType:
    return type.with_shape(tuple(fresh_symbol() if n in dynamic_dims else n for n in type.shape))
