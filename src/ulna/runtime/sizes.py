"""Symbolic dimensions at run time, when every symbol has a number."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ulna.errors import InputError
from ulna.ir.conditions import Condition
from ulna.ir.dims import FUNCTIONS, Atom, Call, Dim, Expr, Shape, Symbol, as_atom
from ulna.ir.nodes import Value
from ulna.ir.types import Array, TensorType
from ulna.limits import TENSOR_BYTES

_ON_INTEGERS: Mapping[str, Callable[..., Any]] = {**FUNCTIONS, "min": min, "max": max}


class Evaluator(dict[Atom, int]):
    """Starts with the symbols' values, and remembers each function of them that it works out."""

    def __missing__(self, atom: Atom) -> int:
        if not isinstance(atom, Call):
            raise KeyError(atom)
        value = self[atom] = int(_ON_INTEGERS[atom.function](*self.shape(atom.arguments)))
        return value

    def size(self, dim: Dim) -> int:
        if not isinstance(dim, Expr):
            return dim
        total: int = dim.constant
        for monomial, term in dim.terms.items():
            for atom in monomial:
                term *= self[atom]
            total += term
        return total

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.size, shape))

    def satisfies(self, conditions: Iterable[Condition]) -> bool:
        return all(
            self.size(expr) == 0 if exact else self.size(expr) >= 0 for expr, exact in conditions
        )


def evaluator(sizes: Mapping[Symbol, int]) -> Evaluator:
    return Evaluator(sizes.items())


def define(symbol: Symbol, size: int, sizes: dict[Symbol, int]) -> None:
    """Give a symbol a value that came from data."""
    if size < symbol.low:
        raise InputError(f"a size that comes from data must be {symbol.low} or more, not {size}")
    TENSOR_BYTES.check(size, "a size that comes from data makes a tensor of at least")
    sizes[symbol] = size


def bind_symbols(declared: Shape, actual: tuple[int, ...], sizes: dict[Symbol, int]) -> None:
    """Give each symbol that is a whole dimension its value, unless it has one."""
    for dim, size in zip(declared, actual, strict=False):
        if isinstance(symbol := as_atom(dim), Symbol):
            sizes.setdefault(symbol, size)


def sizes_from(
    declared: Iterable[Value | TensorType], arrays: Iterable[Array]
) -> dict[Symbol, int]:
    sizes: dict[Symbol, int] = {}
    for tensor, array in zip(declared, arrays, strict=True):
        bind_symbols(tensor.shape, array.shape, sizes)
    return sizes
