"""The tables that map an operator's name to the function that converts it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.tflite.context import OperatorContext
from ulna.ir.nodes import Value

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    """Checks an operator's operands, and has `function(context, *operands)` build its IR nodes.

    An operand that the file omits (index -1) is passed as None. That is allowed where the parameter
    has a default, and with `allows_omitted` also among the variadic operands. With
    `takes_resources`, an operand may be a resource handle, which is a string.
    """

    function: Callable[..., Value | Sequence[Value]]
    allows_omitted: bool = False
    takes_resources: bool = False

    @cached_property
    def _operand_counts(self) -> tuple[int, int | None, int | None]:
        """The minimum and maximum operand counts, and how many leading operands are required."""
        _, *parameters = inspect.signature(self.function).parameters.values()
        named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        fewest = sum(p.default is p.empty for p in named)
        if any(p.kind is p.VAR_POSITIONAL for p in parameters):
            return fewest, None, fewest if self.allows_omitted else None
        return fewest, len(named), fewest

    def __call__(
        self, context: OperatorContext, operands: Sequence[Any]
    ) -> Value | Sequence[Value]:
        fewest, most, present = self._operand_counts
        if len(operands) < fewest or (most is not None and len(operands) > most):
            expected = fewest if fewest == most else f"{fewest} to {most or 'any number of'}"
            raise ModelError(f"expected {expected} operands, got {len(operands)}")
        if None in operands[:present]:
            raise ModelError(f"operand {operands.index(None)} is absent, and is not optional")
        if not self.takes_resources and any(isinstance(operand, str) for operand in operands):
            raise UnsupportedError("it cannot take a resource")
        return self.function(context, *operands)


BUILTINS: dict[str, Converter] = {}
# The custom operators that Ulna implements.
CUSTOM: dict[str, Converter] = {}
# The custom operators that come from `register_custom_operator`.
REGISTERED: dict[str, Converter] = {}


def converter_for(name: str, is_custom: bool) -> Converter | None:
    return CUSTOM.get(name, REGISTERED.get(name)) if is_custom else BUILTINS.get(name)


def builtin(name: str, **traits: bool) -> Callable[[FunctionT], FunctionT]:
    return _registering(BUILTINS, name, traits)


def custom(name: str, **traits: bool) -> Callable[[FunctionT], FunctionT]:
    return _registering(CUSTOM, name, traits)


def _registering(
    table: dict[str, Converter], name: str, traits: dict[str, bool]
) -> Callable[[FunctionT], FunctionT]:
    def register(function: FunctionT) -> FunctionT:
        table[name] = Converter(function, **traits)
        return function

    return register
