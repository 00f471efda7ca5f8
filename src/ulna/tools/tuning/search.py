"""The search for faster schedules: coordinate descent, in all parts of a model at once.

A kernel's time depends on its neighbours and on the caches, so it is timed within the whole model.
Each trial compiles the model with one decision changed in every region. A region is a set of layers
that share no kernel and no decision with the others, so its time judges its own change.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ulna.backends.choices import Decision, Stage
from ulna.ir.nodes import Layer
from ulna.tools.tuning.trials import KernelTimes, Trial

# For some decisions' keys, the name of an alternative.
Changes: TypeAlias = dict[str, str]

# A change must save this fraction of its region's time, in two separate measurements.
_MIN_GAIN = 0.02
# A region with less than this fraction of the model's time is left alone.
_MIN_SHARE = 0.003


class Move(NamedTuple):
    """Changes that were timed together, and the seconds of their region before and after."""

    changes: Changes
    layers: frozenset[Layer]
    before: float
    after: float

    @property
    def gains(self) -> bool:
        return self.after < self.before * (1 - _MIN_GAIN)


class Search:
    """`best` is the fastest trial so far, and `moves` are what led to it."""

    def __init__(self, make_trial: Callable[[Changes], Trial], rounds: int) -> None:
        self._make_trial, self._rounds = make_trial, rounds
        self._untuned = self.best = make_trial({})
        self.moves: list[Move] = []
        # The keys of all decisions that the search has taken up.
        self.keys: set[str] = set()
        self.trials = self.disagreements = 0

    def plan(self, stage: Stage) -> list[Changes]:
        """The trials of a stage's new decisions. Each region takes the likeliest change first."""
        new = (item for item in self.best.met.items() if item[0] not in self.keys)
        decisions = {key: each for key, each in new if each.stage is stage}
        self.keys.update(decisions)
        if not any(each.alternatives for each in decisions.values()):
            return []
        (times,) = self.best.time_with()
        least = _MIN_SHARE * sum(seconds for _, seconds in times)
        queues: list[Iterable[Changes]] = []
        for layers, keys in _regions(decisions, times):
            if _seconds(times, layers) >= least:
                by_rank = _by_rank({key: decisions[key].alternatives for key in keys})
                # A chain's layers can only change together.
                singly = ({key: name} for changes in by_rank for key, name in changes.items())
                queues.append(by_rank if stage is Stage.CHAINING else singly)
        rounds = itertools.islice(itertools.zip_longest(*queues, fillvalue={}), self._rounds)
        return [{key: name for each in parts for key, name in each.items()} for parts in rounds]

    def descend(self, plan: Iterable[Changes]) -> None:
        """Time each of a stage's trials against `best`, and then combine what gained most."""
        moves = [move for changes in plan for move in self._try(changes)[1] if move.gains]
        winners: Changes = {}
        for move in sorted(moves, key=lambda move: move.after - move.before):
            if winners.keys().isdisjoint(move.changes):
                winners |= move.changes
        if not winners:
            return
        # The best of many noisy times flatters its candidate, so the winners are timed afresh.
        trial, moves = self._try(winners)
        moves = [move for move in moves if move.gains]
        confirmed = {key: name for move in moves for key, name in move.changes.items()}
        if confirmed and confirmed != winners:
            trial = self._checked(confirmed)
        if confirmed and trial:
            self.best = trial
            self.moves += moves

    def _checked(self, changes: Changes) -> Trial | None:
        """`best` with `changes`, unless its outputs then differ from the untuned model's."""
        trial = self._make_trial(self.best.chosen | changes)
        self.trials += 1
        if trial.agrees_with(self._untuned):
            return trial
        self.disagreements += 1
        return None

    def _try(self, changes: Changes) -> tuple[Trial | None, list[Move]]:
        if (trial := self._checked(changes)) is None:
            return None, []
        before, after = self.best.time_with(trial)
        moves = [
            Move(
                {key: changes[key] for key in keys},
                layers,
                _seconds(before, layers),
                _seconds(after, layers),
            )
            for layers, keys in _regions({k: self.best.met[k] for k in changes}, before + after)
        ]
        return trial, moves


def _by_rank(alternatives: Mapping[str, Sequence[str]]) -> list[Changes]:
    """Every decision's first alternative, then every second one, and so on."""
    return [
        {key: names[rank] for key, names in alternatives.items() if rank < len(names)}
        for rank in range(max(map(len, alternatives.values())))
    ]


def _regions(
    decisions: Mapping[str, Decision], times: KernelTimes
) -> Iterator[tuple[frozenset[Layer], list[str]]]:
    """The sets of layers that kernels and decisions connect, each with its decisions' keys."""
    region_of: dict[Layer, frozenset[Layer]] = {}
    linked: list[Collection[Layer]] = [layers for layers, _ in times]
    for layers in linked + [decision.layers for decision in decisions.values()]:
        joined = frozenset(layers).union(*{region_of.get(layer, ()) for layer in layers})
        region_of.update(dict.fromkeys(joined, joined))
    keys = defaultdict(list)
    # Packing threads meet decisions in any order.
    for key, decision in sorted(decisions.items()):
        if decision.layers:
            keys[region_of[next(iter(decision.layers))]].append(key)
    return iter(keys.items())


def _seconds(times: KernelTimes, region: frozenset[Layer]) -> float:
    return sum(seconds for layers, seconds in times if not region.isdisjoint(layers))
