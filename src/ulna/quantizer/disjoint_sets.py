"""Union-find."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class DisjointSets(Generic[T]):
    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def find(self, item: T) -> T:
        path = []
        while item in self._parents:
            path.append(item)
            item = self._parents[item]
        self._parents.update(dict.fromkeys(path, item))
        return item

    def join(self, first: T, *others: T) -> None:
        root = self.find(first)
        for other in map(self.find, others):
            if other != root:
                self._parents[other] = root

    def partition(self, items: Iterable[T]) -> list[list[T]]:
        sets: dict[T, list[T]] = {}
        for item in items:
            sets.setdefault(self.find(item), []).append(item)
        return list(sets.values())
