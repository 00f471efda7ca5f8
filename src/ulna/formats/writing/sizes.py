"""Dynamic dimensions as tensors, which a file computes from the shapes of its inputs."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from functools import reduce

from ulna.errors import UnsupportedError
from ulna.ir.dims import Atom, Call, Dim, Expr, Shape, Symbol, as_atom, is_static, static
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import FLOAT32, DType, TensorType
from ulna.ops.elementwise import cast, equal, maximum, minimum, where
from ulna.ops.movement import Slice, concat, narrow, reshape, vector_of

_TO_THE_END = 2**31 - 1
_FUNCTIONS: dict[str, Callable[[Value, Value], Value]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": minimum,
    "max": maximum,
    "broadcast": lambda a, b: where(equal(a, 1), b, a),
}


class SizeVector(Op):
    """Dimensions as one vector. The legalizer replaces it with the arithmetic that gives them."""

    dims: Shape
    dtype: DType

    def decompose(self) -> Value:
        return vector_of(self.dims, self.dtype)


def size_vector(dims: Iterable[Dim], dtype: DType) -> Value:
    shape = tuple(dims)
    return constant(static(shape), dtype) if is_static(shape) else SizeVector(shape, dtype)()


def reshape_target(shape: Shape) -> Shape:
    """`shape` with -1 for its dynamic dimension if it has just one, which the engine can infer."""
    dynamic = [size for size in shape if isinstance(size, Expr)]
    if len(dynamic) != 1 or 0 in shape:
        return shape
    return tuple(-1 if isinstance(size, Expr) else size for size in shape)


def slice_ends(op: Slice, shape: Shape) -> list[Dim]:
    """The exclusive end of each axis, for an engine that reads slices as Python does."""
    ends: list[Dim] = []
    for start, size, step, extent in zip(op.starts, op.sizes, op.steps, shape, strict=True):
        end = start + size * step
        if step < 0:
            # Counted from the back, since an end of -1 would mean the last element.
            end -= extent
        ends.append(_TO_THE_END if isinstance(end, Expr) and end == extent and step > 0 else end)
    return ends


class Sizes:
    """The tensors that hold one graph's dynamic dimensions. Each is computed once.

    `shape_of` makes the format's shape operator, whose result has `dtype`. `legalized` turns Ulna's
    operators into the format's. A body takes the symbols that its own tensors do not have as extra
    arguments, which are listed in `captured`.
    """

    def __init__(
        self,
        shape_of: Callable[[Value], Value],
        dtype: DType,
        legalized: Callable[[Value], Value],
        is_body: bool,
    ) -> None:
        self.shape_of, self.dtype, self.legalized = shape_of, dtype, legalized
        self.is_body = is_body
        self.captured: dict[Symbol, Value] = {}
        self._axes: dict[Dim, tuple[Value, int]] = {}
        self._shapes: dict[Value, Value] = {}
        self._vectors: dict[Shape, Value] = {}

    def notice(self, values: Iterable[Value]) -> None:
        """Record the symbols that can be read from the shapes of `values`."""
        for value in values:
            for axis, size in enumerate(value.shape):
                if isinstance(as_atom(size), Symbol):
                    self._axes.setdefault(size, (value, axis))

    def define(self, symbols: Shape, sizes: Value) -> None:
        flat = reshape(cast(sizes, self.dtype), [len(symbols)])
        for n, size in enumerate(symbols):
            self._vectors[size,] = self.legalized(narrow(flat, 0, n, 1))

    def argument(self, symbol: Symbol) -> Value:
        return self.captured.setdefault(symbol, Value(TensorType((1,), self.dtype)))

    def vector(self, dims: Shape) -> Value:
        if is_static(dims):
            return constant(static(dims), self.dtype)
        if dims not in self._vectors:
            self._vectors[dims] = self.legalized(self._computed(dims))
        return self._vectors[dims]

    def _computed(self, dims: Shape) -> Value:
        if len(dims) > 1:
            runs = itertools.groupby(dims, lambda size: isinstance(size, Expr))
            parts = ([(n,) for n in run] if dynamic else [tuple(run)] for dynamic, run in runs)
            return concat([self.vector(part) for part in itertools.chain(*parts)], 0)
        (dim,) = dims
        assert isinstance(dim, Expr)
        if atom := as_atom(dim):
            return self._atom(atom)
        terms = [self.vector((dim.constant,))] if dim.constant else []
        for monomial, coefficient in dim.terms.items():
            term = reduce(operator.mul, (self.vector((atom.expr,)) for atom in monomial))
            terms.append(term if coefficient == 1 else term * coefficient)
        return reduce(operator.add, terms)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Call):
            if atom.function == "scale":
                factor = int(atom.arguments[1]) / int(atom.arguments[2])
                return cast(cast(self.vector(atom.arguments[:1]), FLOAT32) * factor, self.dtype)
            return reduce(_FUNCTIONS[atom.function], (self.vector((n,)) for n in atom.arguments))
        assert isinstance(atom, Symbol)
        if atom.expr in self._axes:
            value, axis = self._axes[atom.expr]
            if value not in self._shapes:
                self._shapes[value] = self.legalized(self.shape_of(value))
            return narrow(self._shapes[value], 0, axis, 1)
        if not self.is_body:
            raise UnsupportedError(f"no tensor has the size {atom}")
        return self.argument(atom)
