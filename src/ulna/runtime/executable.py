"""What runs a graph: `Variants`, or with host operators `Stages` or a `Dispatcher`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ulna.runtime.runner import allocate_fresh

if TYPE_CHECKING:
    from ulna.backends.interface import Sizes
    from ulna.ir.nodes import Node, Value
    from ulna.ir.types import Array
    from ulna.runtime.runner import Allocate, KernelProfile, Runner

# Stands for a backend's name where the runtime runs a node itself.
HOST = "host"


class Settled(NamedTuple):
    """`runner` is right while the sizes stay, and so do the arguments at `settings`."""

    runner: Runner
    settings: tuple[int, ...] = ()


class Executable(ABC):
    # When it last ran, in `runner.ticks`, if it is one of several `Variants`.
    used = 0

    @abstractmethod
    def run(
        self,
        arguments: Sequence[Array],
        sizes: Sizes,
        allocate: Allocate = allocate_fresh,
        profile: list[KernelProfile] | None = None,
    ) -> list[Array]:
        """The results for plain arguments that fit `sizes`. Kernel times are added to `profile`."""

    @abstractmethod
    def prepare(self, sizes: Sizes) -> bool:
        """Compile all that needs no more than `sizes`, and say whether that was everything."""

    @abstractmethod
    def runners(self) -> Iterator[Runner]:
        """The programs of the latest run; before any, programs for sizes that stand for all."""

    @abstractmethod
    def placed(self, arguments: Sequence[Value], backends: dict[Node, str]) -> list[Value]:
        """The results, from the optimized nodes of `runners`. Fills in each node's backend."""

    def settled(self, arguments: Sequence[Array], sizes: Sizes) -> Settled | None:
        """What any further run like this one may call directly, if that is decided."""
        return None
