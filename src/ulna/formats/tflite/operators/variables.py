"""Resource variables. A handle is the variable's name, and never reaches the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.tflite import options as tables
from ulna.formats.tflite.call import Call, builtin
from ulna.formats.tflite.operators.common import stored
from ulna.formats.tflite.variables import Variables, zeros
from ulna.ir.dims import is_static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value
from ulna.ir.types import TensorType
from ulna.ops.evaluation import evaluate
from ulna.ops.movement import reshape
from ulna.options import Options


def _variable(call: Call, handle: Any, type: TensorType, resizable: bool) -> Value:
    """A variable's stored numbers. One that nothing has set yet is zeros of `type`."""
    if not isinstance(handle, str):
        raise ModelError("its first operand must be a resource")
    return call.scope.variables.get(handle, lambda: (type.stored, zeros(type)), resizable)


@builtin("VAR_HANDLE")
def var_handle(call: Call) -> Any:
    options = call.options(tables.VarHandleOptions)
    return f"resource {options.container}/{options.shared_name}"


@builtin("READ_VARIABLE", takes_resources=True)
def read_variable(call: Call, handle: Any) -> Value:
    """A result that is declared with no axes takes whatever shape the variable has."""
    type = TensorType(call.output().shape, call.dtype, call.quantization)
    return _variable(call, handle, type, resizable=not type.shape)


@builtin("ASSIGN_VARIABLE", takes_resources=True)
def assign_variable(call: Call, handle: Any, value: Any) -> Sequence[Value]:
    if not isinstance(value, Value):
        raise ModelError("a variable cannot hold a resource")
    variables = call.scope.variables
    first = variables.outermost.initial.get(handle)
    before = _variable(call, handle, value.type, first is not None and first.shape != value.shape)
    sizes = zip(before.shape, value.shape, strict=False)
    resized = any(is_static(pair) and pair[0] != pair[1] for pair in sizes)
    is_fixed = is_static(variables.outermost.on_entry[handle].shape)
    if (before.dtype, before.rank) != (value.dtype, value.rank) or (resized and is_fixed):
        raise UnsupportedError(f"a variable of {before.type} cannot become {value.type.stored}")
    after = stored(value)
    variables.now[handle] = reshape(after, before.shape) if is_fixed else after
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
