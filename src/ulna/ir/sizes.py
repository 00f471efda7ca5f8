"""Binding symbolic sizes to numbers, and evaluating shapes and conditions with them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ulna.ir.conditions import Condition
from ulna.ir.dims import FUNCTIONS, Atom, Call, Dim, Expr, Shape, Symbol, as_atom

_ON_INTEGERS: Mapping[str, Callable[..., Any]] = {**FUNCTIONS, "min": min, "max": max}


def bind_symbols(declared: Iterable[Shape], actual: Iterable[Iterable[int]]) -> dict[Symbol, int]:
    """Read the symbols' values off the `actual` shapes.

    Only a dimension of `declared` that is a bare symbol binds it, and the first such dimension
    wins.
    """
    sizes: dict[Symbol, int] = {}
    for dims, shape in zip(declared, actual, strict=True):
        for dim, size in zip(dims, shape, strict=False):
            if isinstance(symbol := as_atom(dim), Symbol):
                sizes.setdefault(symbol, size)
    return sizes


def sizes_from(declared: Iterable[Any], arrays: Iterable[Any]) -> dict[Symbol, int]:
    """`bind_symbols`, for values or types and the arrays that are given for them."""
    return bind_symbols([each.shape for each in declared], [array.shape for array in arrays])


class Evaluator(dict[Atom, int]):
    """Evaluates dimensions for given values of the symbols, and caches common subexpressions."""

    def __init__(self, sizes: Mapping[Symbol, int]) -> None:
        super().__init__(sizes.items())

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
