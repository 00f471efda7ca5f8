"""A builder's ends, and its record of which nodes make up which layer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypedDict, TypeVar, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ulna.builder.operands import Tensor, checked_dtype, make_constant, operand
from ulna.errors import ModelError
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, Expr, symbol
from ulna.ir.graph import Graph, State, sort_nodes
from ulna.ir.nodes import Layer, Node, Op, Value, as_tuple
from ulna.ir.types import FLOAT32, Quantization, TensorType
from ulna.ir.verify import verify
from ulna.ops.host import collect_definitions
from ulna.ops.movement import Reshape, Transpose, as_dims
from ulna.ops.quantized import quantize

ResultT = TypeVar("ResultT", bound=Value | Sequence[Value])
MethodT = TypeVar("MethodT", bound=Callable[..., Any])


class LayerOptions(TypedDict, total=False):
    """What every layer takes. A layer with several results takes a quantization for each."""

    name: str | None
    quantization: Quantization | Sequence[Quantization | None] | None


def operator_name(function: str) -> str:
    return function.title().replace("_", "")


def layer(method: MethodT) -> MethodT:
    """Make a method a layer named after it. Its `LayerOptions` are applied here.

    An array or a number that is given for a `Value` becomes a constant.
    """
    operator, annotations = operator_name(method.__name__), method.__annotations__

    def converted(name: str, item: Any) -> Any:
        if annotations[name] == "Value":
            return operand(item)
        is_count = isinstance(item, np.integer) and "Tensor" not in annotations[name]
        return int(item) if is_count else item

    @functools.wraps(method)
    def recorded(self: Core, *operands: Any, **parameters: Any) -> Any:
        options = {key: parameters.pop(key, None) for key in LayerOptions.__annotations__}
        if unknown := parameters.keys() - annotations.keys():
            raise TypeError(f"{method.__name__}() has no parameter {min(unknown)!r}")

        def compute() -> Any:
            given = map(converted, annotations, operands)
            return method(self, *given, **{n: converted(n, x) for n, x in parameters.items()})

        return self.layer(operator, compute, **options)

    return cast(MethodT, recorded)


class _Record(NamedTuple):
    name: str
    operator: str
    nodes: Sequence[Node]
    results: Sequence[Value]


class Core:
    def __init__(self) -> None:
        self._inputs: dict[str, Value] = {}
        self._outputs: dict[str, Value] = {}
        self._constants: list[tuple[str, Value]] = []
        self._states: dict[Value, State] = {}
        self._definitions: list[Value] = []
        self._records: list[_Record] = []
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
        """A string in `shape` names a size that each run decides. A quantization sets the dtype."""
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
        """A copy of `data`. With a quantization, integers are as stored, and floats are real."""
        value = make_constant(data, dtype, quantization)
        if name:
            self._constants.append((name, value))
            self._names[value] = name
        return value

    def state(
        self, name: str, initial: ArrayLike, *, quantization: Quantization | None = None
    ) -> Value:
        """A tensor that is kept between runs. `update` says what it becomes."""
        taken = any(state.name == name for state in self._states.values())
        require(not taken, f"there is already a state named {name!r}")
        start = make_constant(initial, None, quantization)
        current = Value(start.type)
        self._states[current] = State(name, current, current, np.asarray(start.data))
        self._names[current] = name
        return current

    def update(self, state: Value, value: Tensor) -> None:
        """Make `value` the `state` of the next run."""
        require(state in self._states, f"{state} is not a state of this builder")
        self._states[state] = self._states[state]._replace(next=operand(value, state))

    def output(self, value: Value, name: str | None = None) -> None:
        """Add an output. It takes the name of its layer, unless given one."""
        require(isinstance(value, Value), f"an output must be a value, not {type(value).__name__}")
        self._record_unnamed(sort_nodes([value], self._recorded))
        name = name or self._names.get(value, f"output_{len(self._outputs)}")
        require(self._outputs.get(name, value) is value, f"two outputs are named {name!r}")
        self._outputs[name] = value

    def apply(self, op: Op, *operands: Value, **options: Unpack[LayerOptions]) -> Any:
        """A layer of any operator in `ulna.ops`: its result, or a tuple of them."""

        def results() -> Value | Sequence[Value]:
            outputs = op.apply(operands).outputs
            return outputs[0] if len(outputs) == 1 else outputs

        return self.layer(op.name, results, **options)

    def layer(
        self, operator: str, compute: Callable[[], ResultT], **options: Unpack[LayerOptions]
    ) -> ResultT:
        """One layer of all that `compute` makes, other layers included."""
        name = options.get("name") or f"{operator}_{len(self._records)}"
        start = Node.next_serial()
        self._depth += 1
        try:
            with collect_definitions() as definitions:
                made = compute()
            results = _quantized(as_tuple(made), options.get("quantization"), start)
        except ModelError as error:
            if self._depth > 1:
                raise
            raise ModelError(f"layer {name!r}: {error}") from None
        finally:
            self._depth -= 1
        self._definitions += definitions
        if not self._depth:
            nodes = sort_nodes([*results, *self._definitions], self._recorded)
            self._record_unnamed(node for node in nodes if node.serial < start)
            self._record(name, operator, [node for node in nodes if node.serial > start], results)
        return cast(ResultT, results[0] if isinstance(made, Value) else results)

    def build(self, *outputs: Value, **named: Value) -> Graph:
        """The verified graph. Any values given here are added as outputs first."""
        for name, value in (*((None, value) for value in outputs), *named.items()):
            self.output(value, name)
        require(self._outputs, "a graph needs an output")
        states = tuple(self._states.values())
        self._record_unnamed(sort_nodes([state.next for state in states], self._recorded))
        tensors = _Tensors({**self._inputs, **self._outputs})
        for name, value in self._constants:
            tensors.add(name, value)
        layers = []
        for index, (name, operator, nodes, results) in enumerate(self._records):
            names = map(tensors.add, _result_names(name, results), results)
            layers.append(Layer(index, name, operator, tuple(names)))
            for node in nodes:
                node.origin = (layers[-1],)
        ends = dict(self._inputs), dict(self._outputs), states, tuple(self._definitions)
        return verify(Graph(*ends, tuple(layers), tensors.values))

    def _record(
        self, name: str, operator: str, nodes: Sequence[Node], results: Sequence[Value]
    ) -> None:
        self._records.append(_Record(name, operator, nodes, results))
        self._recorded.update(value for node in nodes for value in node.outputs)
        self._names.update(zip(results, _result_names(name, results), strict=True))

    def _record_unnamed(self, nodes: Iterable[Node]) -> None:
        """Give a layer to each node that was made without the builder, as by `x + y`."""
        for node in nodes:
            self._record(f"{node.op.name}_{len(self._records)}", node.op.name, [node], node.outputs)


class _Tensors:
    """Values by name. A name that is taken by another value gets a number."""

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
    start: int,
) -> tuple[Value, ...]:
    each = wanted if isinstance(wanted, Sequence) else [wanted] * len(results)
    require(len(each) == len(results), f"it has {len(results)} results to quantize")
    return tuple(
        value if quantization is None else with_quantization(value, quantization, start)
        for value, quantization in zip(results, each, strict=True)
    )


def with_quantization(value: Value, quantization: Quantization, start: int) -> Value:
    """`value`, quantized by the very operator that computes it, if that was made after `start`.

    That operator can then be lowered to integers, where a later conversion would round twice.
    """
    node = value.node
    if value.quantization == quantization:
        return value
    if not node or node.serial < start or len(node.outputs) > 1 or node.op.sees_storage:
        return quantize(value, quantization)
    if isinstance(node.op, Reshape | Transpose) and quantization.axis is None:
        return node.op(with_quantization(node.inputs[0], quantization, start))
    return node.op(*node.inputs, quantization=quantization)
