"""The table of translations: for each ATen operator, the function that builds it in Ulna's IR.

A translation takes a `Site` and then the operator's arguments, as its schema in PyTorch has them.
A file's arguments are checked against the parameters' annotations, which are the keys of `_KINDS`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol, TypeAlias, TypeVar

from ulna.errors import ModelError, UndecidedError, UnsupportedError
from ulna.formats.pt2.program import Body, Opaque
from ulna.ir.dims import Dim, Expr, Shape
from ulna.ir.nodes import Value
from ulna.ir.types import DType

# A float that depends on a run is a float64 `Value` with no axes.
Scalar: TypeAlias = "Value | Dim | float"
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# These say how a result is stored. Its dtype is taken from the file's description of it.
_STORAGE_KEYWORDS = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")


class Site(Protocol):
    """What a translation may ask about the call that it translates."""

    @property
    def operator(self) -> str:
        """The operator's name, without that of the overload."""

    @property
    def overload(self) -> str:
        """What follows the first dot in the name, as in "add.Tensor" and "operator.add"."""

    @property
    def dtype(self) -> DType:
        """The dtype of the first result, which saves repeating PyTorch's type promotion."""

    @property
    def default_dtype(self) -> DType:
        """That of `torch.get_default_dtype`, which a Python float has beside integers."""

    @property
    def result_count(self) -> int: ...

    @property
    def rank(self) -> int:
        """The rank that the file gives the first result."""

    def size(self, axis: int) -> Dim | None:
        """The file's formula for an axis of the first result, if its symbols are known."""

    def wants(self, position: int) -> bool:
        """Whether anything reads a result. A translation may give None for one that is not."""

    def operand_layout(self) -> tuple[Shape, Dim | None]:
        """The strides that the first operand had in PyTorch, and its storage offset if known."""

    def define(self, number: Value) -> Dim:
        """An integer that is computed from data, as a size."""

    def assume(self, truth: Dim, rule: str) -> None:
        """Refuse the runs in which `truth` is 0."""

    def inline(
        self, body: Body, arguments: Sequence[Any], is_conditional: bool = False
    ) -> list[Any]:
        """The results of a subgraph. If it `is_conditional`, some runs may skip it."""


_KINDS: dict[str, Callable[[Any], bool]] = {
    "Any": lambda x: True,
    "Value": lambda x: isinstance(x, Value),
    "Scalar": lambda x: isinstance(x, Value | Expr | int | float),
    "Dim": lambda x: isinstance(x, Expr | int),
    "int": lambda x: isinstance(x, int),
    "float": lambda x: isinstance(x, int | float),
    "bool": lambda x: isinstance(x, int),
    "str": lambda x: isinstance(x, str),
    "Body": lambda x: isinstance(x, Body),
}


def _checked(given: Any, annotation: str, name: str) -> Any:
    if annotation.endswith(" | None"):
        return given if given is None else _checked(given, annotation[:-7], name)
    if annotation.startswith("Sequence["):
        # A schema's `int[2]` also takes one number.
        listed = given if isinstance(given, list) else [given]
        return tuple(_checked(each, annotation[9:-1], name) for each in listed)
    if _KINDS[annotation](given):
        return given
    if annotation in ("int", "float", "bool") and isinstance(given, Expr | Value):
        raise UndecidedError(f"{name} must be a constant")
    if given.__class__ is Opaque:
        raise UnsupportedError(f"{name} cannot be {given.kind}")
    raise ModelError(f"{name} cannot be {given!r:.60}")


class Translation:
    """`aliases` is whether, in PyTorch, a result may share the memory of the first operand."""

    def __init__(self, function: Callable[..., Any], aliases: bool) -> None:
        self.function, self.aliases = function, aliases

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def __call__(self, site: Site, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        kept = {name: x for name, x in keywords.items() if name not in _STORAGE_KEYWORDS}
        try:
            bound = self._signature.bind(site, *arguments, **kept)
        except TypeError as error:
            raise UnsupportedError(
                f"its arguments are not those that Ulna knows: {error}"
            ) from None
        for name, given in list(bound.arguments.items())[1:]:
            parameter = self._signature.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                bound.arguments[name] = [_checked(x, parameter.annotation, name) for x in given]
            else:
                bound.arguments[name] = _checked(given, parameter.annotation, name)
        return self.function(*bound.args, **bound.kwargs)


# It is complete once `operators.translations()` has been called.
REGISTERED: dict[str, Translation] = {}


def operator(names: str, aliases: bool = False) -> Callable[[FunctionT], FunctionT]:
    """Register a translation for `names`, which are set apart by spaces."""

    def register(function: FunctionT) -> FunctionT:
        translation = Translation(function, aliases)
        for name in names.split():
            assert name not in REGISTERED, f"{name} is translated twice"
            REGISTERED[name] = translation
        return function

    return register
