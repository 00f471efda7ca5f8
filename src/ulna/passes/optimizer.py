"""The driver that applies rewrites to a graph, numbers them, and dumps and verifies each pass.

A sweep visits every node once, and applies the first rewrite in a list that matches it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ulna.ir.graph import Graph
from ulna.ir.nodes import Layer, Node, Op, as_tuple
from ulna.ir.rewrite import Replacement, Uses, rewrite
from ulna.ir.verify import verify
from ulna.options import Options
from ulna.passes.bodies import with_bodies
from ulna.passes.fold_sizes import size_folding
from ulna.passes.merge_duplicates import duplicate_merging
from ulna.passes.rules import Function, Rewrite

logger = logging.getLogger(__name__)

# A sweep revisits the nodes that it makes. Another sweep is needed only if a value lost a reader
# after its node was visited. This limit keeps the time linear for any graph.
_MOST_SWEEPS = 6


class AppliedRewrite(NamedTuple):
    """One application of a rewrite: its name, and the operator and layers of the replaced node."""

    rewrite: str
    operator: str
    layers: tuple[Layer, ...]


class Optimizer:
    """Runs the passes of one compilation. Rewrite number `n`, from 1, is `applied[n - 1]`."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.applied: list[AppliedRewrite] = []
        self._passes = 0

    @property
    def is_stopped(self) -> bool:
        limit = self.options.rewrite_limit
        return limit is not None and len(self.applied) >= limit

    def run(self, name: str, graph: Graph, function: Callable[[Graph], Graph]) -> Graph:
        """Run `function` as the pass `name`. Dump and verify the result if the options ask."""
        graph = function(graph)
        logger.debug("pass %s: %r", name, graph)
        if folder := self.options.dump_dir:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{self._passes:02}-{name}.txt").write_text(f"{graph}\n", encoding="utf-8")
        self._passes += 1
        return verify(graph) if self.options.verify_passes else graph

    def simplify(
        self, graph: Graph, rewrites: Sequence[Rewrite], sweeps: int = _MOST_SWEEPS
    ) -> Graph:
        """Sweep until nothing changes, with size folding and CSE in addition to `rewrites`."""
        finished: set[Graph] = set()
        on_body = partial(self.simplify, rewrites=rewrites, sweeps=sweeps)
        for _ in range(sweeps):
            before, every = graph, (size_folding(), *rewrites, duplicate_merging())
            graph = self._sweep(graph, every, on_body, finished, revisit=True)
            if graph is before:
                break
        return graph

    def sweep(self, graph: Graph, rewrites: Sequence[Rewrite], revisit: bool = True) -> Graph:
        """One sweep. Without `revisit`, the nodes that a rewrite makes are left as they are."""
        on_body = partial(self.sweep, rewrites=rewrites, revisit=revisit)
        return self._sweep(graph, rewrites, on_body, set(), revisit)

    def _sweep(
        self,
        graph: Graph,
        rewrites: Sequence[Rewrite],
        on_body: Callable[[Graph], Graph],
        finished: set[Graph],
        revisit: bool,
    ) -> Graph:
        by_kind: dict[type[Op], list[Function]] = {}

        def rule(node: Node, uses: Uses) -> Replacement:
            kind = type(node.op)
            if kind not in by_kind:
                by_kind[kind] = [r.function for r in rewrites if issubclass(kind, r.kinds)]
            return with_bodies(node, on_body, finished) or self._first(by_kind[kind], node, uses)

        return graph if self.is_stopped else rewrite(graph, rule, revisit=revisit)

    def _first(self, functions: Sequence[Function], node: Node, uses: Uses) -> Replacement:
        for function in () if self.is_stopped else functions:
            replacement = function(node.op, node, uses)
            if replacement is None:
                continue
            results = as_tuple(replacement)
            # Equal symbolic sizes can have different formulas. If the types differ so, the node
            # stays.
            if [v.type for v in results] == [v.type for v in node.outputs]:
                self.applied.append(AppliedRewrite(function.__name__, node.op.name, node.origin))
                logger.debug("rewrite %d: %s on %s", len(self.applied), function.__name__, node)
                return results
        return None
