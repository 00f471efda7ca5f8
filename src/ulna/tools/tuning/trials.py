"""A model compiled with some choices, to be checked and timed."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from ulna.backends.choices import Choices, Decision
from ulna.ir.nodes import Layer
from ulna.ir.types import Array
from ulna.runtime.caching.cache import Cache
from ulna.runtime.compiling.graphs import building
from ulna.runtime.context import Context
from ulna.runtime.engine import Engine
from ulna.runtime.model import Model
from ulna.runtime.settings import Settings
from ulna.runtime.sources import Source
from ulna.tools.comparison.agreement import PRECISION_TOLERANCES, distance
from ulna.tools.performance.latency import prepare_for

# Each kernel's layers and seconds.
KernelTimes: TypeAlias = list[tuple[tuple[Layer, ...], float]]

# A comparison takes at least so many turns, and more until it has taken this long.
_MIN_TURNS, _MAX_TURNS, _SECONDS = 7, 200, 0.4


class Trial:
    """`arrays` and `state` are what it runs on. `met` has the decisions of its compilation.

    Only a final trial is compiled just as a load would compile it, and is put in the cache.
    """

    def __init__(
        self,
        source: Source,
        settings: Settings,
        arrays: Sequence[Array],
        state: Mapping[str, Array],
        chosen: Mapping[str, str],
        is_final: bool = False,
    ) -> None:
        self.chosen, self.met = dict(chosen), dict[str, Decision]()
        self.arrays, self._tolerance = arrays, PRECISION_TOLERANCES[settings.options.precision]
        settings = dataclasses.replace(settings, choices=Choices(self.chosen, self.met))
        context = Context(settings)
        if not is_final:
            # A child process could not report the decisions that it met.
            context.cache, context.is_transferable = Cache(None), False
        self.model = building(lambda: Model(Engine(source, context)))
        prepare_for(self.model, arrays)
        self.model.set_state(state)
        self._results = [*self.model.run(*arrays).values(), *self.model.state.values()]
        self.model.set_state(state)

    def agrees_with(self, other: Trial) -> bool:
        """Schedules differ only in the order of float sums, so no quantized step is forgiven."""
        pairs = zip(self._results, other._results, strict=True)
        return all(distance(a, b, forgiven=0) <= self._tolerance for a, b in pairs)

    def time_with(self, *others: Trial) -> list[KernelTimes]:
        """The kernels' times in this trial and in `others`, which take turns to run."""
        trials, end = (self, *others), time.perf_counter() + _SECONDS
        turns: list[list[KernelTimes]] = []
        while len(turns) < _MIN_TURNS or (len(turns) < _MAX_TURNS and time.perf_counter() < end):
            turns.append([trial._time_once() for trial in trials])
        return [_undisturbed(runs) for runs in zip(*turns, strict=True)]

    def _time_once(self) -> KernelTimes:
        return [(each.layers, each.seconds) for each in self.model._time_kernels(self.arrays)]


def _undisturbed(runs: Sequence[KernelTimes]) -> KernelTimes:
    """One of each kernel's least times. Other work on the machine can only add to a time."""
    return [
        (samples[0][0], sorted(seconds for _, seconds in samples)[len(samples) // 8])
        for samples in zip(*runs, strict=False)
    ]
