"""Measured choices, which take the place of a backend's estimates. `ulna.tune` finds them.

A backend names each decision that it makes, and the alternatives to its own pick. A compilation
follows the choices that it is given, and can list the decisions that it met.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from ulna.ir.nodes import Layer

T = TypeVar("T")


class Stage(Enum):
    """In the order of a compilation. A stage's choices decide what later stages have to decide."""

    ALGORITHM = "algorithms"
    CHAINING = "chaining"
    SCHEDULE = "tiles and loops"
    THREADS = "threads"


class Decision(NamedTuple):
    """Identical layers share a decision. The most promising of its `alternatives` is first."""

    stage: Stage
    layers: set[Layer]
    alternatives: list[str]


class Choices(NamedTuple):
    """The name of an alternative for some decisions' keys. `met`, if given, is filled in."""

    chosen: Mapping[str, str]
    met: dict[str, Decision] | None = None

    def decide(
        self,
        stage: Stage,
        key: str,
        layers: tuple[Layer, ...],
        estimated: T,
        candidates: Mapping[str, T],
    ) -> T:
        """The chosen one of `candidates`, or else the `estimated` best."""
        if self.met is not None:
            others = [name for name, each in candidates.items() if each != estimated]
            self.met.setdefault(key, Decision(stage, set(), others)).layers.update(layers)
        return candidates.get(self.chosen.get(key, ""), estimated)


_current: ContextVar[Choices | None] = ContextVar("choices", default=None)


@contextmanager
def following_choices(choices: Choices | None) -> Iterator[None]:
    token = _current.set(choices)
    try:
        yield
    finally:
        _current.reset(token)


def current_choices() -> Choices | None:
    """None for a model that has not been tuned."""
    return _current.get()
