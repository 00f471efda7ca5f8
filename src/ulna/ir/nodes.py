"""Operators, the nodes that apply them, and the values that flow between nodes.

Calling an operator on values makes a node and returns its result. Nodes are immutable: a rewrite
makes new ones. Each value points to the node that computes it, so a value leads to the whole
subgraph behind it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from enum import Enum
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar, dataclass_transform

import numpy as np

from ulna.errors import ModelError
from ulna.ir import conditions
from ulna.ir.conditions import Condition
from ulna.ir.dims import Dim, Shape, symbols_of
from ulna.ir.types import FLOAT32, Array, DType, Quantization, TensorType, as_dtype
from ulna.limits import NODES

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

Operand: TypeAlias = "Value | Dim | float | Array | np.generic"
OpT = TypeVar("OpT", bound="Op")


@dataclass(frozen=True)
class Layer:
    """A layer as the model file or the builder names it, for messages and profiles.

    `index` is its position among the layers, and `outputs` are the names of its output tensors.
    """

    index: int
    name: str
    operator: str
    outputs: tuple[str, ...] = field(default=(), compare=False)


_origin: ContextVar[tuple[Layer, ...]] = ContextVar("origin", default=())


@contextmanager
def origin(*layers: Layer) -> Iterator[None]:
    """Record `layers` as the `origin` of every node that is made inside this block."""
    token = _origin.set(layers)
    try:
        yield
    finally:
        _origin.reset(token)


_inferred: ContextVar[dict[object, tuple[list[TensorType], list[Condition]]]] = ContextVar("types")


@contextmanager
def remembering_types() -> Iterator[None]:
    """Inside, identical layers of one model are decomposed once to find their results' types."""
    token = _inferred.set({})
    try:
        yield
    finally:
        _inferred.reset(token)


@cache
def _syntax() -> Mapping[str, Callable[..., Value]]:
    """The functions behind `+`, `@`, `[]` and the rest, loaded when one is first used.

    They make operators, which are defined on top of this module. Finding them by name lets a
    model that comes from the cache use `Value` without importing any operator.
    """
    functions: Mapping[str, Callable[..., Value]] = import_module("ulna.ops.syntax").FUNCTIONS
    return functions


def _overload(name: str, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return _syntax()[name](other, self) if swapped else _syntax()[name](self, other)

    return method


class Value:
    """A tensor in a graph: the result of `node`, a constant with `data`, or else an input.

    Arithmetic, `<`, `>` and indexing add nodes to the graph, and mean what they do in NumPy. `==`
    does not: it compares the objects' identity.
    """

    __slots__ = ("__weakref__", "data", "node", "type")
    __array_ufunc__ = None

    def __init__(self, type: TensorType, node: Node | None = None, data: Array | None = None):
        self.type, self.node, self.data = type, node, data

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.type.quantization

    def made_by(self, kind: type[OpT]) -> tuple[OpT, tuple[Value, ...]] | None:
        """The operator and operands of the node that computes this value, if it is a `kind`."""
        node = self.node
        return (node.op, node.inputs) if node and isinstance(node.op, kind) else None

    __add__, __radd__ = _overload("add"), _overload("add", True)
    __sub__, __rsub__ = _overload("sub"), _overload("sub", True)
    __mul__, __rmul__ = _overload("mul"), _overload("mul", True)
    __truediv__, __rtruediv__ = _overload("div"), _overload("div", True)
    __floordiv__, __mod__ = _overload("floor_div"), _overload("mod")
    __and__, __or__, __xor__ = _overload("and"), _overload("or"), _overload("xor")
    __lshift__, __rshift__ = _overload("shift_left"), _overload("shift_right")
    __lt__, __le__ = _overload("less"), _overload("less_equal")
    __gt__, __ge__ = _overload("less", True), _overload("less_equal", True)
    __matmul__ = _overload("matmul")

    def __neg__(self) -> Value:
        return _syntax()["neg"](self)

    def __invert__(self) -> Value:
        return _syntax()["not"](self)

    def __getitem__(self, key: Any) -> Value:
        return _syntax()["subscript"](self, key)

    def __repr__(self) -> str:
        source = self.node.op.name if self.node else "input" if self.data is None else "constant"
        return f"<{source} {self.type}>"


def constant(
    data: ArrayLike, dtype: DTypeLike | None = None, quantization: Quantization | None = None
) -> Value:
    """A constant value. `data` is not copied, so the caller must not change it afterwards."""
    dtype = quantization.dtype if quantization else dtype
    array = np.asarray(data, None if dtype is None else as_dtype(dtype))
    return Value(TensorType(array.shape, array.dtype, quantization), data=array)


class Node:
    """An operator applied to operands.

    `serial` counts nodes as they are made, so sorting by it gives a topological order. `origin`
    lists the model's layers whose work the node does. `conditions` are the constraints on symbolic
    sizes that the operator's type rule assumed.
    """

    __slots__ = ("conditions", "inputs", "op", "origin", "outputs", "serial")
    _serials = itertools.count()

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Value],
        types: Sequence[TensorType],
        conditions: Sequence[Condition] = (),
    ) -> None:
        NODES.spend(1, "the model takes")
        self.op, self.inputs, self.conditions = op, tuple(inputs), tuple(conditions)
        self.outputs = tuple(Value(type, self) for type in types)
        self.origin = _origin.get()
        self.serial = Node.next_serial()

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, part in state[1].items():
            setattr(self, name, part)
        # A serial from the process that wrote the pickle would not order correctly here.
        self.serial = Node.next_serial()

    @staticmethod
    def next_serial() -> int:
        return next(Node._serials)

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def is_quantized(self) -> bool:
        return any(value.type.quantization for value in self.inputs + self.outputs)

    def __repr__(self) -> str:
        operands = ", ".join(str(value.type) for value in self.inputs)
        return f"{self.op}({operands}) -> {', '.join(str(v.type) for v in self.outputs)}"


@dataclass_transform(frozen_default=True)
class Op:
    """An operator. Each subclass is a frozen dataclass whose fields are its parameters.

    A primitive defines `infer`, its type rule, and `evaluate`, its reference implementation. Any
    other operator defines `decompose`, and its type rule is derived from the decomposition.

    Operators are defined on real numbers. The type rule sees a quantized operand as float32, and
    the caller says how each result is quantized. The quantization passes supply the integer
    arithmetic.
    """

    # Whether the result's elements are picked from the first operand, as by a slice or a gather.
    # The result then inherits that operand's quantization.
    copies_elements: ClassVar[bool] = False
    # Whether each result element depends only on the matching elements of the broadcast operands.
    elementwise: ClassVar[bool] = False
    # Whether `infer` is given quantized types as they are, and not as float32.
    takes_quantized_types: ClassVar[bool] = False
    # Other names for parameters, as (alias, parameter) pairs.
    parameter_aliases: ClassVar[tuple[tuple[str, str], ...]] = ()
    _parameters: ClassVar[tuple[str, ...]]
    _defaults: ClassVar[dict[str, Any]]
    _key: ClassVar[attrgetter[Any]]

    def __init_subclass__(cls) -> None:
        # `Op` has one __init__, __eq__ and __repr__ for all subclasses. Letting dataclass generate
        # them for each class would take a third of the import time.
        cls.__doc__ = cls.__doc__ or cls.__name__
        dataclass(init=False, eq=False, repr=False)(cls)
        declared = fields(cls)  # type: ignore[arg-type]
        cls._parameters = tuple(each.name for each in declared)
        cls._defaults = {f.name: f.default for f in declared if f.default is not MISSING}
        cls._key = attrgetter("__class__", *cls._parameters)
        for alias, name in cls.parameter_aliases:
            setattr(cls, alias, property(attrgetter(name)))

    def __init__(self, *ordered: Any, **named: Any) -> None:
        given, names = self.__dict__, self._parameters
        for alias, name in self.parameter_aliases:
            if alias in named:
                named[name] = named.pop(alias)
        given.update(self._defaults)
        given.update(zip(names, ordered))  # noqa: B905
        given.update(named)
        unknown = named and named.keys() - names[len(ordered) :]
        if unknown or not len(ordered) <= len(given) == len(names):
            raise TypeError(f"{self.name} takes {names}, but got {ordered} and {named}")

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to the parameter {name!r}")

    def __eq__(self, other: object) -> bool:
        return other.__class__ is self.__class__ and self._key(self) == self._key(other)

    def __hash__(self) -> int:
        return hash(self._key(self))

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._parameters)
        return f"{type(self).__qualname__}({given})"

    @property
    def name(self) -> str:
        return type(self).__name__

    def infer(self, *operands: Any) -> TensorType | Sequence[TensorType]:
        """The type rule: the results' types, or a `ModelError` if the operands are invalid."""
        # The text tells 1 from 1.0 and True. An operator that holds more than data has no key.
        is_plain = _is_plain(tuple(vars(self).values()))
        known = _inferred.get({}) if is_plain else {}
        if (found := known.get(key := (type(self), is_plain and repr(self), operands))) is None:
            results = as_tuple(self.decompose(*map(Value, operands)))
            assumed = [each for node in sort_nodes(results) for each in node.conditions]
            found = [value.type for value in results], assumed
            # A size that comes from data is a new symbol each time.
            dims = [*(n for value in results for n in value.shape), *(c.expr for c in assumed)]
            if symbols_of(dims) <= symbols_of(n for each in operands for n in each.shape):
                known[key] = found
        conditions.recorded.get([]).extend(found[1])
        return [*found[0]]

    def evaluate(self, *operands: Any) -> Any:
        """Compute the results with NumPy. Only primitives have this; it specifies them."""
        raise NotImplementedError

    def decompose(self, *operands: Any) -> Value | Sequence[Value] | None:
        """Build the same results from simpler operators, or return None if that is impossible."""
        return None

    def inherited_quantization(self, operand: TensorType) -> Quantization | None:
        """The result's quantization if the caller gives none, from the first operand's type."""
        quantization = operand.quantization
        return (
            quantization
            if self.copies_elements and quantization and quantization.axis is None
            else None
        )

    @property
    def is_primitive(self) -> bool:
        return type(self).evaluate is not Op.evaluate

    def __call__(self, *operands: Value, quantization: Quantization | None = None) -> Value:
        return self.apply(operands, [quantization]).output

    def apply(
        self, operands: Sequence[Value], quantizations: Sequence[Quantization | None] = ()
    ) -> Node:
        """Check the operands' types and make a node. `quantizations` are those of its results."""
        found: list[Condition] = []
        token = conditions.recorded.set(found)
        try:
            seen = (v.type if self.takes_quantized_types else v.type.real for v in operands)
            types = list(as_tuple(self.infer(*seen)))
        except ModelError as error:
            listed = ", ".join(str(value.type.stored) for value in operands)
            raise ModelError(f"{self.name}({listed}): {error}") from None
        finally:
            conditions.recorded.reset(token)
        carried = self.inherited_quantization(operands[0].type) if operands else None
        for position, type in enumerate(types):
            given = quantizations[position] if position < len(quantizations) else None
            if (quantization := given or carried) and type.dtype == FLOAT32:
                types[position] = TensorType(type.shape, quantization.dtype, quantization)
            elif given and not self.takes_quantized_types:
                raise ModelError(f"{self.name}: a result of {type.dtype} cannot be quantized")
        return Node(self, operands, types, found)


def _is_plain(parameter: object) -> bool:
    """Whether its `repr` says all about it."""
    if isinstance(parameter, tuple):
        return all(map(_is_plain, parameter))
    return parameter is None or isinstance(parameter, int | float | str | np.dtype | Enum)


def sort_nodes(results: Iterable[Value], given: Container[Value] = ()) -> list[Node]:
    """The nodes that compute `results`, in topological order. The search stops at `given`."""
    found: set[Node] = set()
    pending = list(results)
    while pending:
        value = pending.pop()
        if value.node and value.node not in found and value not in given:
            found.add(value.node)
            pending += value.node.inputs
    return sorted(found, key=lambda node: node.serial)


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, list | tuple) else (results,)
