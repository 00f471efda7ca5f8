"""A part of a graph that Ulna runs. It is compiled when it is called, for that call's weights."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch.autograd import forward_ad

from ulna import api
from ulna.errors import UlnaError
from ulna.formats.pt2.from_torch import archive_of_graph
from ulna.formats.pt2.program import Role
from ulna.formats.pt2.scope import RefusedCallsError
from ulna.ir.types import Array
from ulna.logs import log
from ulna.pytorch.partition import SegmentMaker, partition
from ulna.pytorch.tensors import as_array, as_writable_array, tensor_maker
from ulna.pytorch.threads import without_openmp
from ulna.pytorch.weights import Watch, address_of
from ulna.system.forks import new_lock

# The one option that is not `ulna.load`'s.
TRUST_VERSIONS = "trust_versions"
# A weight that changes this often, each time within so few calls, is made an input of the model.
_MOST_CHANGES, _FEW_CALLS = 3, 32
# Past this many modules that share one graph, the weights in which they differ are inputs too.
_MOST_VARIANTS = 128


@dataclass(slots=True)
class _Variant:
    """The model for one set of weights.

    `positions` are those of its inputs among all operands, or None if it takes all but the weights.
    """

    run: Callable[..., Mapping[str, Array]]
    positions: Sequence[int] | None
    outputs: Sequence[str]
    as_tensor: Callable[[Array], Any]
    watch: Watch
    calls: int = 0


def _has_tangent(operand: Any) -> bool:
    return isinstance(operand, torch.Tensor) and forward_ad.unpack_dual(operand).tangent is not None


def _address_and_layout(weight: Any) -> Hashable:
    return address_of(weight), weight.shape, weight.stride(), weight.dtype


class Segment:
    def __init__(
        self,
        module: Any,
        weight_count: int,
        in_place: Mapping[int, int],
        options: Mapping[str, Any],
    ) -> None:
        self._module, self._in_place, self._options = module, in_place, options
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._is_constant = [True] * weight_count
        # By the number of threads and the addresses of the constant weights.
        self._variants: dict[tuple[Hashable, ...], _Variant] = {}
        self._latest_key: tuple[Hashable, ...] = ()
        # With Inductor's `freezing` on, Dynamo does not guard a weight's layout for any backend.
        self._locate = _address_and_layout if inductor_config.freezing else address_of
        self._latest_calls = 0
        self._changes: Counter[int] = Counter()
        self._replacement: Callable[..., Sequence[Any]] | None = None
        self._lock = new_lock()

    @staticmethod
    def maker(options: Mapping[str, Any]) -> SegmentMaker:
        return lambda module, count, in_place: Segment(module, count, in_place, options).call

    def call(self, weights: tuple[Any, ...], *inputs: Any) -> Sequence[Any]:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, weights + inputs)):
            return self._in_pytorch(weights + inputs, "it needs forward-mode derivatives")
        with self._lock:
            variant = None if self._replacement else self._variant_for(weights)
        if variant is None:
            assert self._replacement is not None
            return self._replacement(*weights, *inputs)
        variant.calls = self._latest_calls = variant.calls + 1
        operands = inputs
        if variant.positions is not None:
            operands = (*map((weights + inputs).__getitem__, variant.positions),)
        try:
            if self._in_place:
                return self._run_in_place(variant, weights + inputs)
            results = variant.run(*map(as_array, operands))
        except UlnaError as error:
            # Mostly the input is bad, and PyTorch now raises the error that the program expects.
            return self._in_pytorch(weights + inputs, error)
        return [*map(variant.as_tensor, results.values())]

    def _in_pytorch(self, operands: Sequence[Any], reason: object) -> Sequence[Any]:
        results: Sequence[Any] = self._module(*operands)
        log(__name__).warning("a call ran in PyTorch: %s", reason)
        return results

    def _run_in_place(self, variant: _Variant, operands: Sequence[Any]) -> Sequence[Any]:
        """An updated input is its own result, so PyTorch has nothing to copy back.

        Ulna overwrites only elements that it does not read, so a failed run can be repeated.
        """
        written = {n: as_writable_array(operands[n]) for n in self._in_place.values()}
        positions = variant.positions
        if positions is None:
            positions = range(len(self._is_constant), len(operands))
        arrays = (written[n] if n in written else as_array(operands[n]) for n in positions)
        out = {variant.outputs[result]: written[n] for result, n in self._in_place.items()}
        return [
            operands[self._in_place[n]] if n in self._in_place else variant.as_tensor(array)
            for n, array in enumerate(variant.run(*arrays, out=out).values())
        ]

    def _variant_for(self, weights: tuple[Any, ...]) -> _Variant | None:
        constants = [*itertools.compress(weights, self._is_constant)] if self._changes else weights
        key = (torch.get_num_threads(), *map(self._locate, constants))
        if variant := self._variants.get(key):
            if not (changed := variant.watch.changed(constants)):
                self._latest_key = key
                return variant
            self._count_changes(changed, variant.calls)
            # The old model is freed before the new one is made.
            self._variants.pop(key, None)
            del variant
        elif len(key) == len(self._latest_key):
            pairs = enumerate(zip(key[1:], self._latest_key[1:], strict=True))
            moved = [position for position, (now, before) in pairs if now != before]
            is_another_module = len(moved) == len(constants) and self._latest_key in self._variants
            if not is_another_module or len(self._variants) >= _MOST_VARIANTS:
                self._count_changes(moved, self._latest_calls)
        return self._compile(weights)

    def _count_changes(self, changed: Iterable[int], calls: int) -> None:
        """`changed` has positions among the constants, which were good for so many `calls`."""
        constants = [n for n, is_constant in enumerate(self._is_constant) if is_constant]
        restless = []
        for position in (constants[n] for n in changed):
            self._changes[position] = self._changes[position] + 1 if calls < _FEW_CALLS else 0
            if self._changes[position] >= _MOST_CHANGES:
                self._is_constant[position] = False
                restless.append(self._inputs[position].name)
        if restless:
            self._variants.clear()
            log(__name__).warning(
                "some weights (%d) keep changing, or differ between modules that share the rest. "
                "From now on they are read in each call, which is slower. torch.compiler.reset() "
                "undoes that",
                len(restless),
            )

    def _compile(self, weights: tuple[Any, ...]) -> _Variant | None:
        names = [node.name for node in self._inputs]
        named = dict(itertools.compress(zip(names, weights, strict=False), self._is_constant))
        threads, variants = torch.get_num_threads(), self._variants
        # The loop is over a copy, since freeing a weight also removes its variant.
        for moved in [key for key, each in variants.copy().items() if each.watch.has_moved]:
            variants.pop(moved, None)
        key = self._latest_key = (threads, *map(self._locate, named.values()))
        options = {"threads": threads, **self._options}
        trusts_versions = bool(options.pop(TRUST_VERSIONS, False))
        watch = Watch(
            [*named.values()],
            lambda: variants.pop(key, None),
            options["threads"] or threads,
            trusts_versions,
        )
        roles = [Role("parameter", n) if n in named else Role("user_input", "") for n in names]
        outputs = [Role("user_output", "")] * len(self._module.graph.output_node().args[0])
        try:
            archive = archive_of_graph(self._module, roles, outputs, named, self._ranges())
            model = api.load(archive, **options)
        except UlnaError as error:
            self._replacement = self._without(error)
            return None
        watch.start([*named.values()])
        positions = [names.index(info.name) for info in model.inputs]
        is_usual = positions == [*range(len(weights), len(names))]
        variants[key] = variant = _Variant(
            model.run if options["threads"] == 1 else without_openmp(model.run),
            None if is_usual else positions,
            [info.name for info in model.outputs],
            tensor_maker(info.dtype for info in model.outputs),
            watch,
        )
        return variant

    def _ranges(self) -> dict[str, tuple[Any, Any]]:
        """The symbols' lower bounds, which shorten formulas. Dynamo's guards keep the rest."""
        examples = (node.meta.get("val") for node in self._module.graph.nodes)
        sizes = (n for x in examples for n in getattr(x, "shape", [x]))
        nodes = [n.node for n in sizes if isinstance(n, torch.SymInt)]
        return {
            str(symbol): (node.shape_env.var_to_range[symbol].lower, None)
            for node in nodes
            for symbol in sorted(node.expr.free_symbols, key=str)
            if symbol in node.shape_env.var_to_range
        }

    def _without(self, error: UlnaError) -> Callable[..., Sequence[Any]]:
        """The segment with the calls that Ulna refused left to PyTorch, or else all of it."""
        module = self._module
        names = {node.name for node in module.graph.nodes if node.op == "call_function"}
        if isinstance(error, RefusedCallsError) and not names.isdisjoint(error.reasons):
            refused = {name: reason for name, (_, reason) in error.reasons.items()}
            weights = set(self._inputs[: len(self._is_constant)])
            module = partition(module, weights, Segment.maker(self._options), refused)
        else:
            log(__name__).warning("a graph runs in PyTorch: %s", error)
        forward: Callable[..., Sequence[Any]] = module.forward
        return forward
