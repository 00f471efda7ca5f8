"""IF, WHILE and composites.

Flow stays inside one workload if its bodies keep their sizes. Otherwise the host runs it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ulna.errors import UnsupportedError
from ulna.formats.tflite import options as tables
from ulna.formats.tflite.call import Call, builtin
from ulna.formats.tflite.variables import Variables
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, fresh_symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value
from ulna.ir.types import BOOL, TensorType
from ulna.ops.control import If, While
from ulna.ops.host import collect_definitions
from ulna.ops.host_flow import HostIf, HostWhile, covering, still_needed
from ulna.ops.known import known
from ulna.ops.movement import reshape


class _Traced(NamedTuple):
    """A subgraph's results, and what it did beside them."""

    results: list[Any]
    variables: Variables
    definitions: list[Value]

    def graph(self, arguments: list[Value], results: list[Value]) -> Graph:
        definitions = still_needed(self.definitions, results)
        return replace(Graph.between(arguments, results), definitions=definitions)

    def entering(self, kept: dict[str, Value]) -> list[Value]:
        return [self.variables.on_entry[name] for name in kept]

    def leaving(self, kept: dict[str, Value]) -> list[Value]:
        return [self.variables.now[name] for name in kept]


def _trace(
    call: Call, subgraph: int, arguments: Sequence[Any], held: dict[str, TensorType] | None = None
) -> _Traced:
    """`held` are the types of variables whose sizes change from one iteration to the next."""
    variables = Variables(call.scope.variables, held)
    with collect_definitions() as definitions:
        results = call.scope.inner(subgraph, variables).run(arguments)
    return _Traced(results, variables, definitions)


def _shared_variables(call: Call, *bodies: _Traced) -> dict[str, Value]:
    """The variables that any of `bodies` touches, as they are outside. Each is given them all."""
    names = [name for body in bodies for name in body.variables.now]
    for body in bodies:
        for name in names:
            body.variables.get(name)
    return {name: call.scope.variables.now[name] for name in names}


def _is_fixed(operand: Any) -> bool:
    """Whether a body can hold the operand itself: a resource, or a constant."""
    return isinstance(operand, str) or operand.data is not None


def _tensors(items: Sequence[Any]) -> list[Value]:
    if not all(isinstance(item, Value) for item in items):
        raise UnsupportedError("it cannot choose between resources")
    return list(items)


def _flag(items: Sequence[Any]) -> Value:
    require(len(items) == 1 and _tensors(items)[0].dtype == BOOL, "the condition must be one bool")
    return reshape(items[0], ())


@builtin("STABLEHLO_COMPOSITE", takes_resources=True)
def composite(call: Call, *operands: Any) -> Sequence[Value]:
    index = call.options(tables.StableHLOCompositeOptions).decomposition_subgraph_index
    return call.scope.inner(index, call.scope.variables).run(operands)


@builtin("IF", takes_resources=True)
def if_(call: Call, condition: Any, *operands: Any) -> Sequence[Value]:
    options, flag = call.options(tables.IfOptions), _flag([condition])
    indices = options.then_subgraph_index, options.else_subgraph_index
    if (decided := known(flag)) is not None:
        return call.scope.inner(indices[not decided], call.scope.variables).run(operands)
    passed = {x: Value(x.type) for x in operands if not _is_fixed(x)}
    branches = [_trace(call, index, [passed.get(x, x) for x in operands]) for index in indices]
    kept = _shared_variables(call, *branches)
    then, otherwise = (
        b.graph([*b.entering(kept), *passed.values()], b.leaving(kept) + _tensors(b.results))
        for b in branches
    )
    first, second = ([value.type for value in graph.results] for graph in (then, otherwise))
    require(len(first) == len(second), "the branches give different numbers of results")
    op: If | HostIf = If(then, otherwise)
    # What one branch takes for granted about sizes need not hold when the other runs.
    if first != second or any(b.definitions or b.conditions for b in (then, otherwise)):
        types = (covering(a, b, set()) for a, b in zip(first, second, strict=True))
        op = HostIf(tuple(types), then, otherwise)
    return _without_variables(call, op.apply([flag, *kept.values(), *passed]).outputs, kept)


def _without_variables(call: Call, results: Sequence[Value], kept: dict[str, Value]) -> list[Value]:
    """Put the first of `results` in the variables, and give the others."""
    call.scope.variables.now.update(zip(kept, results, strict=False))
    return list(results[len(kept) :])


@builtin("WHILE", takes_resources=True)
def while_(call: Call, *operands: Any) -> Sequence[Value]:
    options = call.options(tables.WhileOptions)
    table = call.scope.file.subgraph(options.body_subgraph_index)
    require(len(table.inputs) == len(table.outputs) == len(operands), "the body has other ends")
    ends = zip(table.inputs, table.outputs, strict=True)
    carried = [n for n, (before, after) in enumerate(ends) if before != after]
    passed = [n for n, x in enumerate(operands) if n not in carried and not _is_fixed(x)]
    types = [x.type for x in _tensors([operands[n] for n in carried + passed])]
    loose: set[Dim] = set()
    held: dict[str, TensorType] = {}
    while True:
        arguments = dict(zip(carried + passed, map(Value, types), strict=True))
        inside = [arguments.get(n, x) for n, x in enumerate(operands)]
        step = _trace(call, options.body_subgraph_index, inside, held)
        following = _tensors([step.results[n] for n in carried])
        wider = [covering(a, b.type, loose) for a, b in zip(types, following, strict=False)]
        entered = {name: value.type for name, value in step.variables.on_entry.items()}
        held = {n: covering(type, step.variables.now[n].type, loose) for n, type in entered.items()}
        if wider == types[: len(carried)] and held == entered:
            break
        types[: len(carried)] = wider
    test = _trace(call, options.cond_subgraph_index, inside, held)
    kept = _shared_variables(call, step, test)
    if test.variables.now != test.variables.on_entry:
        raise UnsupportedError("its condition cannot change a variable")
    condition = test.graph([*test.entering(kept), *arguments.values()], [_flag(test.results)])
    body = step.graph([*step.entering(kept), *arguments.values()], step.leaving(kept) + following)
    op: While | HostWhile = While(condition, body)
    if loose or condition.definitions or body.definitions:
        last = (_with_fresh_sizes(x.type, loose) for x in body.arguments[: len(body.results)])
        op = HostWhile(tuple(last), condition, body)
    given = [*kept.values(), *(operands[n] for n in arguments)]
    results = _without_variables(call, op.apply(given).outputs, kept)
    changed = dict(zip(carried, results, strict=False))
    return [changed.get(n, x) for n, x in enumerate(operands)]


def _with_fresh_sizes(type: TensorType, loose: set[Dim]) -> TensorType:
    return type.with_shape(tuple(fresh_symbol() if n in loose else n for n in type.shape))
