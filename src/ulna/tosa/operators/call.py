"""One use of a TOSA operator, and the checks of operands that several definitions share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ulna.ir.conditions import require
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT8, DType, is_float
from ulna.ops.elementwise import equal, where
from ulna.ops.known import known_numbers

F = TypeVar("F", bound=Callable[..., Any])
DEFINITIONS: dict[str, Callable[..., Value | Sequence[Value]]] = {}


class Call(NamedTuple):
    """An operator's name and attributes, and its first result's dtype, which the file chooses."""

    kind: str
    attributes: Any
    dtype: DType

    def axis(self, x: Value) -> int:
        axis: int = self.attributes.axis
        require(0 <= axis < x.rank, f"axis {axis} is out of range for rank {x.rank}")
        return axis

    def ignores_nan(self, x: Value) -> bool:
        return is_float(x.dtype) and getattr(self.attributes, "nan_mode", None) == "IGNORE"

    def with_nan_mode(self, x: Value, find: Callable[[Value], Value], identity: float) -> Value:
        """`find(x)`, a maximum or minimum with this `identity`, under the call's `nan_mode`.

        With IGNORE, the result is NaN only where every element that went into it is NaN.
        """
        if not self.ignores_nan(x):
            return find(x)
        is_number = equal(x, x)
        any_number = equal(
            find(where(is_number, constant(-identity, x.dtype), identity)), -identity
        )
        return where(any_number, find(where(is_number, x, identity)), np.nan)


def defines(*kinds: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        DEFINITIONS.update(dict.fromkeys(kinds, function))
        return function

    return register


def numbers(value: Value, role: str, count: int | None = None) -> tuple[Any, ...]:
    """The elements of a constant vector."""
    expected = count is None or value.shape == (count,)
    require(expected, f"{role} must have {count} elements, but its shape is {list(value.shape)}")
    return tuple(known_numbers(value, role).ravel().tolist())


def zero_point(value: Value) -> int:
    (zero,) = numbers(value, "a zero point", 1)
    require(value.dtype == INT8 or zero == 0, f"only int8 has a zero point, but it is {zero}")
    return int(zero)


def require_rank(rank: int, *operands: Value) -> None:
    ranks = [value.rank for value in operands]
    require(set(ranks) == {rank}, f"expected operands of rank {rank}, but got {ranks}")
