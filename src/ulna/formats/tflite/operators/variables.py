"""Resource variables. A handle is the variable's name, and never reaches the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.tflite import options as tables
from ulna.formats.tflite.call import Call, builtin
from ulna.formats.tflite.operators.common import stored
from ulna.formats.tflite.variables import Variables, zeros
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value
from ulna.ir.types import TensorType
from ulna.ops.evaluation import evaluate
from ulna.ops.movement import reshape
from ulna.options import Options


def _variable(call: Call, handle: Any, type: TensorType) -> Value:
    """A variable's stored numbers. One that nothing has set yet is zeros of `type`."""
    if not isinstance(handle, str):
        raise ModelError("its first operand must be a resource")
    return call.scope.variables.get(handle, lambda: (type.stored, zeros(type)))


@builtin("VAR_HANDLE")
def var_handle(call: Call) -> Any:
    options = call.options(tables.VarHandleOptions)
    return f"resource {options.container}/{options.shared_name}"


@builtin("READ_VARIABLE", takes_resources=True)
def read_variable(call: Call, handle: Any) -> Value:
    return _variable(call, handle, TensorType(call.output().shape, call.dtype, call.quantization))


@builtin("ASSIGN_VARIABLE", takes_resources=True)
def assign_variable(call: Call, handle: Any, value: Any) -> Sequence[Value]:
    if not isinstance(value, Value):
        raise ModelError("a variable cannot hold a resource")
    before = _variable(call, handle, value.type)
    sizes = zip(before.shape, value.shape, strict=False)
    same = (before.dtype, before.rank) == (value.dtype, value.rank)
    if not same or any(isinstance(new, int) and new != old for old, new in sizes):
        raise UnsupportedError(f"a variable of {before.type} cannot become {value.type.stored}")
    call.scope.variables.now[handle] = reshape(stored(value), before.shape)
    return ()


@builtin("CALL_ONCE")
def call_once(call: Call) -> Sequence[Value]:
    """What the subgraph assigns is computed now, and is where the variables start."""
    from ulna.passes.pipeline import optimize

    outer, inner = call.scope.variables, Variables()
    inner.initial.update(outer.initial)
    call.scope.inner(call.options(tables.CallOnceOptions).init_subgraph_index, inner).run([])
    if outer.outer or inner.now.keys() & outer.now.keys():
        raise UnsupportedError("it must be in the main graph, before its variables are used")
    states = inner.states
    graph = Graph.between((state.current for state in states), (state.next for state in states))
    arrays = evaluate(optimize(graph, Options(), lambda node: True), [s.initial for s in states])
    outer.initial.update(zip((state.name for state in states), arrays, strict=True))
    return ()
