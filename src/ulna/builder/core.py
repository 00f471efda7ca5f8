"""The builder's inputs, outputs and state, and its record of which IR nodes form each layer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ulna.builder.operands import TensorLike, checked_dtype, make_constant, operand
from ulna.errors import ModelError
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, Expr, symbol
from ulna.ir.graph import Graph, State
from ulna.ir.nodes import Layer, Node, Op, Value, as_tuple, constant, sort_nodes
from ulna.ir.types import FLOAT32, Quantization, TensorType
from ulna.ir.verify import verify
from ulna.ops.host import collect_definitions
from ulna.ops.movement import Reshape, Transpose, as_dims
from ulna.ops.quantized import quantize

ResultT = TypeVar("ResultT", bound=Value | Sequence[Value])
MethodT = TypeVar("MethodT", bound=Callable[..., Any])


class LayerOptions(TypedDict, total=False):
    """Keywords that every layer takes. With several results, `quantization` may be a sequence."""

    name: str | None
    quantization: Quantization | Sequence[Quantization | None] | None


def operator_name(function: str) -> str:
    return function.title().replace("_", "")


def layer(method: MethodT) -> MethodT:
    """Record the nodes that a method creates as one layer, whose operator is the method's name.

    The wrapper applies the `LayerOptions`, so the method ignores them. It also converts an array
    or a number to a constant where the parameter is annotated as `Value`.
    """
    operator, annotations = operator_name(method.__name__), method.__annotations__

    def converted(name: str, item: Any) -> Any:
        if annotations[name] == "Value":
            return operand(item)
        is_count = isinstance(item, np.integer) and "TensorLike" not in annotations[name]
        return int(item) if is_count else item

    @functools.wraps(method)
    def recorded(self: BuilderBase, *operands: Any, **parameters: Any) -> Any:
        options = {key: parameters.pop(key, None) for key in LayerOptions.__annotations__}
        if unknown := parameters.keys() - annotations.keys():
            raise TypeError(f"{method.__name__}() has no parameter {min(unknown)!r}")

        def compute() -> Any:
            given = map(converted, annotations, operands)
            return method(self, *given, **{n: converted(n, x) for n, x in parameters.items()})

        return self.layer(operator, compute, **options)

    return cast(MethodT, recorded)


class _LayerRecord(NamedTuple):
    name: str
    operator: str
    nodes: Sequence[Node]
    results: Sequence[Value]


class BuilderBase:
    def __init__(self) -> None:
        self._inputs: dict[str, Value] = {}
        self._outputs: dict[str, Value] = {}
        self._constants: list[tuple[str, Value]] = []
        self._states: dict[Value, State] = {}
        self._definitions: list[Value] = []
        self._records: list[_LayerRecord] = []
        self._recorded: set[Value] = set()
        self._names: dict[Value, str] = {}
        self._depth = 0

    def input(
        self,
        name: str,
        shape: Iterable[Dim | str],
        dtype: DTypeLike = FLOAT32,
        *,
        quantization: Quantization | None = None,
    ) -> Value:
        """A string in `shape` names a dynamic dimension. A `quantization` overrides `dtype`."""
        require(name not in self._inputs, f"there is already an input named {name!r}")
        sizes = list(shape)
        if not all(isinstance(size, str | int | np.integer | Expr) for size in sizes):
            raise ModelError(f"each size of {name!r} must be a number or a name; got {sizes}")
        dims = as_dims(symbol(size) if isinstance(size, str) else size for size in sizes)
        stored = quantization.dtype if quantization else checked_dtype(dtype)
        value = self._inputs[name] = Value(TensorType(dims, stored, quantization))
        self._names[value] = name
        return value

    def constant(
        self,
        data: ArrayLike,
        dtype: DTypeLike | None = None,
        *,
        quantization: Quantization | None = None,
        name: str | None = None,
    ) -> Value:
        """A copy of `data`. With a `quantization`, floats are quantized; integers are kept."""
        value = make_constant(data, dtype, quantization)
        if name:
            self._constants.append((name, value))
            self._names[value] = name
        return value

    def state(
        self, name: str, initial: ArrayLike, *, quantization: Quantization | None = None
    ) -> Value:
        """A tensor that persists between runs. `update` sets its value for the next run."""
        taken = any(state.name == name for state in self._states.values())
        require(not taken, f"there is already a state named {name!r}")
        if isinstance(initial, np.ndarray) and not quantization and not any(initial.strides):
            # A broadcast number, such as an empty KV cache, is not expanded.
            number = make_constant(initial[(slice(1),) * initial.ndim]).data
            start = constant(np.broadcast_to(np.asarray(number), initial.shape))
        else:
            start = make_constant(initial, None, quantization)
        current = Value(start.type)
        self._states[current] = State(name, current, current, np.asarray(start.data))
        self._names[current] = name
        return current

    def update(self, state: Value, value: TensorLike) -> None:
        """Make `state` hold `value` at the start of the next run."""
        require(state in self._states, f"{state} is not a state of this builder")
        self._states[state] = self._states[state]._replace(next=operand(value, state))

    def output(self, value: Value, name: str | None = None) -> None:
        """Add an output. Its default name is that of the layer that computes it."""
        require(isinstance(value, Value), f"an output must be a value, not {type(value).__name__}")
        self._record_loose_nodes(sort_nodes([value], self._recorded))
        name = name or self._names.get(value, f"output_{len(self._outputs)}")
        require(self._outputs.get(name, value) is value, f"two outputs are named {name!r}")
        self._outputs[name] = value

    def apply(self, op: Op, *operands: Value, **options: Unpack[LayerOptions]) -> Any:
        """Add any operator of `ulna.ops` as a layer. Returns its result, or a tuple of results."""

        def results() -> Value | Sequence[Value]:
            outputs = op.apply(operands).outputs
            return outputs[0] if len(outputs) == 1 else outputs

        return self.layer(op.name, results, **options)

    def layer(
        self, operator: str, compute: Callable[[], ResultT], **options: Unpack[LayerOptions]
    ) -> ResultT:
        """Call `compute`, and record all that it builds, nested layers included, as one layer."""
        name = options.get("name") or f"{operator}_{len(self._records)}"
        first_serial = Node.next_serial()
        self._depth += 1
        try:
            with collect_definitions() as definitions:
                made = compute()
            results = _quantized(as_tuple(made), options.get("quantization"), first_serial)
        except ModelError as error:
            if self._depth > 1:
                raise
            raise ModelError(f"layer {name!r}: {error}") from None
        finally:
            self._depth -= 1
        self._definitions += definitions
        if not self._depth:
            nodes = sort_nodes([*results, *self._definitions], self._recorded)
            self._record_loose_nodes(node for node in nodes if node.serial < first_serial)
            self._record(
                name, operator, [node for node in nodes if node.serial > first_serial], results
            )
        return cast(ResultT, results[0] if isinstance(made, Value) else results)

    def build(self, *outputs: Value, **named: Value) -> Graph:
        """Add the given values as outputs, then verify and return the graph."""
        for name, value in (*((None, value) for value in outputs), *named.items()):
            self.output(value, name)
        require(self._outputs, "a graph needs an output")
        states = tuple(self._states.values())
        self._record_loose_nodes(sort_nodes([state.next for state in states], self._recorded))
        tensors = _TensorTable({**self._inputs, **self._outputs})
        for name, value in self._constants:
            tensors.add(name, value)
        layers = []
        for index, (name, operator, nodes, results) in enumerate(self._records):
            names = map(tensors.add, _result_names(name, results), results)
            layers.append(Layer(index, name, operator, tuple(names)))
            for node in nodes:
                node.origin = (layers[-1],)
        interface = dict(self._inputs), dict(self._outputs), states, tuple(self._definitions)
        return verify(Graph(*interface, tuple(layers), tensors.values))

    def _record(
        self, name: str, operator: str, nodes: Sequence[Node], results: Sequence[Value]
    ) -> None:
        self._records.append(_LayerRecord(name, operator, nodes, results))
        self._recorded.update(value for node in nodes for value in node.outputs)
        self._names.update(zip(results, _result_names(name, results), strict=True))

    def _record_loose_nodes(self, nodes: Iterable[Node]) -> None:
        """Record one layer for each node that was created outside the builder, as by `x + y`."""
        for node in nodes:
            self._record(f"{node.op.name}_{len(self._records)}", node.op.name, [node], node.outputs)


class _TensorTable:
    """Values by name. A name that another value already has gets a numeric suffix."""

    def __init__(self, values: dict[str, Value]) -> None:
        self.values = values

    def add(self, name: str, value: Value) -> str:
        while self.values.setdefault(name, value) is not value:
            name = f"{name}_{len(self.values)}"
        return name


def _result_names(name: str, results: Sequence[Value]) -> list[str]:
    return [name] if len(results) == 1 else [f"{name}:{n}" for n in range(len(results))]


def _quantized(
    results: Sequence[Value],
    wanted: Quantization | Sequence[Quantization | None] | None,
    first_serial: int,
) -> tuple[Value, ...]:
    each = wanted if isinstance(wanted, Sequence) else [wanted] * len(results)
    require(
        len(each) == len(results), f"expected {len(results)} quantizations, one for each result"
    )
    return tuple(
        value if quantization is None else with_quantization(value, quantization, first_serial)
        for value, quantization in zip(results, each, strict=True)
    )


def with_quantization(value: Value, quantization: Quantization, first_serial: int) -> Value:
    """Quantize `value`, if possible by setting the output quantization of the node that makes it.

    That node can then be lowered to integer arithmetic, whereas a separate quantize node would
    round a second time. Only the current layer's nodes, with serials from `first_serial`, are
    rebuilt in this way.
    """
    node = value.node
    if value.quantization == quantization:
        return value
    if (
        not node
        or node.serial < first_serial
        or len(node.outputs) > 1
        or node.op.takes_quantized_types
    ):
        return quantize(value, quantization)
    if isinstance(node.op, Reshape | Transpose) and quantization.axis is None:
        return node.op(with_quantization(node.inputs[0], quantization, first_serial))
    return node.op(*node.inputs, quantization=quantization)
