"""Resource variables. A handle is the variable's name, and never reaches the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.tflite import options as tables
from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.operators.common import stored
from ulna.formats.tflite.registry import builtin
from ulna.formats.tflite.subgraphs import convert_subgraph
from ulna.formats.tflite.variables import Variables, zeros
from ulna.ir.dims import is_static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value
from ulna.ir.types import TensorType
from ulna.ops.evaluation import evaluate
from ulna.ops.movement import reshape
from ulna.options import Options


def _variable(context: OperatorContext, handle: Any, type: TensorType, resizable: bool) -> Value:
    """A variable's value, without quantization. If it was never assigned, zeros of `type`."""
    if not isinstance(handle, str):
        raise ModelError("its first operand must be a resource")
    return context.scope.variables.get(handle, lambda: (type.stored, zeros(type)), resizable)


@builtin("VAR_HANDLE")
def var_handle(context: OperatorContext) -> Any:
    options = context.options(tables.VarHandleOptions)
    return f"resource {options.container}/{options.shared_name}"


@builtin("READ_VARIABLE", takes_resources=True)
def read_variable(context: OperatorContext, handle: Any) -> Value:
    """An output that is declared with an empty shape takes the variable's shape, which may vary."""
    type = TensorType(context.output().shape, context.dtype, context.quantization)
    return _variable(context, handle, type, resizable=not type.shape)


@builtin("ASSIGN_VARIABLE", takes_resources=True)
def assign_variable(context: OperatorContext, handle: Any, value: Any) -> Sequence[Value]:
    if not isinstance(value, Value):
        raise ModelError("a variable cannot hold a resource")
    variables = context.scope.variables
    first = variables.outermost.initial.get(handle)
    before = _variable(
        context, handle, value.type, first is not None and first.shape != value.shape
    )
    sizes = zip(before.shape, value.shape, strict=False)
    resized = any(is_static(pair) and pair[0] != pair[1] for pair in sizes)
    is_fixed = is_static(variables.outermost.on_entry[handle].shape)
    if (before.dtype, before.rank) != (value.dtype, value.rank) or (resized and is_fixed):
        raise UnsupportedError(f"a variable of {before.type} cannot become {value.type.stored}")
    after = stored(value)
    variables.current[handle] = reshape(after, before.shape) if is_fixed else after
    return ()


@builtin("CALL_ONCE")
def call_once(context: OperatorContext) -> Sequence[Value]:
    """Evaluate the subgraph at load time. What it assigns is the variables' initial contents."""
    # Reading any other file does not need the optimizer, which is slow to import.
    from ulna.passes.pipeline import optimize

    outer, inner = context.scope.variables, Variables()
    inner.initial.update(outer.initial)
    convert_subgraph(
        context.scope.inner(context.options(tables.CallOnceOptions).init_subgraph_index, inner), []
    )
    if outer.outer or inner.current.keys() & outer.current.keys():
        raise UnsupportedError("it must be in the main graph, before its variables are used")
    states = inner.states
    graph = Graph.between((state.current for state in states), (state.next for state in states))
    arrays = evaluate(optimize(graph, Options(), lambda node: True), [s.initial for s in states])
    outer.initial.update(zip((state.name for state in states), arrays, strict=True))
    return ()
