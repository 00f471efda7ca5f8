"""Translating a model's main graph, whose structure may depend on what only a run will tell.

Axes may be an input, or an `If` may choose between shapes. Then the layers that remain become one
host operator, a `Remainder`. It translates them during a run, and keeps the result with *guards*:
the answers that the translation relied on. A later run that passes the guards uses it again.
"""

from __future__ import annotations

import hashlib
import threading
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ulna.errors import ModelError, UndecidedError, UnsupportedError
from ulna.formats.onnx.declarations import open_type
from ulna.formats.onnx.guards import Guard, Probe
from ulna.formats.onnx.messages import NodeProto, ValueInfoProto
from ulna.formats.onnx.node import Item, NeedsValueError, TensorList
from ulna.formats.onnx.scope import Scope, undecided
from ulna.formats.onnx.structure import names_read
from ulna.formats.unranked import is_unranked
from ulna.ir.dims import Dim, is_static, symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import Layer, Value, origin
from ulna.ir.types import Array, TensorType
from ulna.ops.host import Choice, Dispatch, Host, collect_definitions

MOST_VARIANTS = 32
MOST_REMEMBERED_RUNS = 4096

_Shapes = Sequence[Sequence[int | None]]


class Step(NamedTuple):
    layer: Layer
    proto: NodeProto


class Program(NamedTuple):
    """Layers in the order of execution, and the model's outputs."""

    steps: Sequence[Step]
    outputs: Sequence[ValueInfoProto]

    def translate(self, scope: Scope, position: int) -> None:
        layer, proto = self.steps[position]
        with origin(layer):
            scope.translate(proto)

    def results(self, scope: Scope) -> list[Value]:
        results = []
        for info in self.outputs:
            if not isinstance(item := scope[info.name], Value):
                raise UnsupportedError(f"a model's outputs must be tensors; {info.name!r} is not")
            results.append(item)
        return results

    def defer(self, scope: Scope, start: int, inputs: Sequence[Value] = ()) -> list[Value]:
        """The outputs, from a host operator that stands for the steps from `start`."""
        remainder = Remainder(Program(self.steps[start:], self.outputs), scope, inputs)
        with origin(*(step.layer for step in self.steps[start:])):
            return list(Dispatch(remainder, remainder.types).apply(remainder.operands).outputs)


class _Variant(NamedTuple):
    """One translation. `shapes` are its arguments', with None where it takes any size."""

    choice: Choice
    guards: Sequence[Guard]
    shapes: _Shapes

    @staticmethod
    def of(graph: Graph, guards: Sequence[Guard]) -> _Variant:
        shapes = [[n if isinstance(n, int) else None for n in x.shape] for x in graph.arguments]
        # The same answers lead to the same translation, so they can name it.
        answers = [(guard.expected.shape, guard.expected.tobytes()) for guard in guards]
        key = hashlib.sha256(repr((shapes, answers)).encode()).hexdigest()
        settings = tuple(sorted({position for guard in guards for position in guard.probe.read}))
        light = all(guard.probe.is_light for guard in guards)
        return _Variant(Choice(graph, key, settings if light else None), guards, shapes)

    def fits(self, host: Host, arrays: Sequence[Array]) -> bool:
        for shape, array in zip(self.shapes, arrays, strict=True):
            sizes = zip(shape, array.shape, strict=False)
            if len(shape) != array.ndim or any(a not in (None, b) for a, b in sizes):
                return False
        return all(guard.holds(host, arrays) for guard in self.guards)


class Remainder:
    def __init__(self, program: Program, scope: Scope, inputs: Sequence[Value]) -> None:
        """The operands are `inputs`, and then whatever else the program reads."""
        self.program, self.types = program, tuple(map(open_type, program.outputs))
        made = {name for step in program.steps for name in step.proto.output}
        read = [name for step in program.steps for name in names_read(step.proto)]
        read += [info.name for info in program.outputs]
        given = {name: scope[name] for name in read if name not in made}
        self.scope = replace(scope, names=ChainMap(given), oracle=undecided)
        tensors = (tensor for item in given.values() for tensor in _tensors_in(item))
        self.operands = list(dict.fromkeys([*inputs, *(t for t in tensors if t.data is None)]))
        self.operands += _tensors_in(scope.generator)
        self._unranked = {value for value in inputs if is_unranked(value.type)}
        self._variants: list[_Variant] = []
        # The operands that light guards read, and the choice for each run that has been seen.
        self._seen: tuple[tuple[int, ...], dict[object, Choice]] = ((), {})
        self._lock = threading.Lock()

    def __call__(self, host: Host, arrays: Sequence[Array]) -> Choice:
        settings, choices = self._seen
        return choices.get(_key(arrays, settings)) or self._choose(host, arrays)

    def _choose(self, host: Host, arrays: Sequence[Array]) -> Choice:
        fitting = (variant for variant in self._variants if variant.fits(host, arrays))
        variant = next(fitting, None) or self._translate(host, arrays)
        with self._lock:
            others = [other for other in self._variants if other is not variant]
            self._variants = [variant, *others[: MOST_VARIANTS - 1]]
            choice, (settings, choices) = variant.choice, self._seen
            settings = tuple(sorted({*settings, *(choice.settings or ())}))
            full = len(others) >= MOST_VARIANTS or len(choices) >= MOST_REMEMBERED_RUNS
            if full or settings != self._seen[0]:
                choices = {}
            if choice.settings is not None:
                choices[_key(arrays, settings)] = choice
            self._seen = settings, choices
        return choice

    def _translate(self, host: Host, arrays: Sequence[Array]) -> _Variant:
        """With symbols for the sizes if it can be done, so that other sizes can use it too."""
        symbols: dict[object, Dim] = {}

        def opened(size: object) -> Dim:
            name = f"size {len(symbols)} with {len(self.program.steps)} layers to go"
            return symbols.setdefault(size, size if isinstance(size, int) else symbol(name))

        types = []
        for value, array in zip(self.operands, arrays, strict=True):
            axes = [(value, axis) for axis in range(array.ndim)]
            sizes = axes if value in self._unranked else value.shape
            types.append(value.type.with_shape(tuple(map(opened, sizes))))
        try:
            return _Variant.of(*_Trial(self, host, arrays, types).run())
        except (ModelError, UndecidedError):
            # Some rules want sizes that are plainly equal, which two symbols never are.
            if is_static(symbols.values()):
                raise
        types = [type.with_shape(array.shape) for type, array in zip(types, arrays, strict=True)]
        return _Variant.of(*_Trial(self, host, arrays, types).run())


def _key(arrays: Sequence[Array], settings: Sequence[int]) -> object:
    return (*[array.shape for array in arrays], *[arrays[n].tobytes() for n in settings])


def _tensors_in(item: Item) -> tuple[Value, ...]:
    return item.tensors if isinstance(item, TensorList) else (item,) if item else ()


def _replaced(item: Item, new: Mapping[Value, Value]) -> Item:
    if isinstance(item, TensorList):
        return TensorList(tuple(new.get(tensor, tensor) for tensor in item.tensors))
    return item and new.get(item, item)


@dataclass
class _Trial:
    """One attempt to translate a remainder, with a run's arrays at hand."""

    remainder: Remainder
    host: Host
    arrays: Sequence[Array]
    types: Sequence[TensorType]
    guards: dict[Value, Guard] = field(default_factory=dict)
    position: int = 0

    def run(self) -> tuple[Graph, list[Guard]]:
        self.arguments = [Value(type) for type in self.types]
        new = dict(zip(self.remainder.operands, self.arguments, strict=True))
        names = {name: _replaced(item, new) for name, item in self.remainder.scope.names.items()}
        scope = replace(self.remainder.scope, names=ChainMap(names), oracle=self._answer)
        scope = replace(scope, generator=scope.generator and new[scope.generator])
        with collect_definitions() as self.definitions:
            results = self._results(scope)
        graph = replace(Graph.between(self.arguments, results), definitions=tuple(self.definitions))
        return graph, list(self.guards.values())

    def _results(self, scope: Scope) -> list[Value]:
        program = self.remainder.program
        for self.position in range(len(program.steps)):
            defined = len(self.definitions)
            try:
                program.translate(scope, self.position)
            except UndecidedError as error:
                fixed = all(is_static(type.shape) for type in self.types)
                if not self.position or not (
                    fixed or defined or isinstance(error, NeedsValueError)
                ):
                    raise
                del self.definitions[defined:]
                return program.defer(scope, self.position)
        return program.results(scope)

    def _answer(self, value: Value) -> Array:
        if value not in self.guards:
            probe = Probe.of(value, self.arguments, self.definitions)
            # A heavy probe repeats work. After the first step, a cut here saves that.
            if probe is None or (self.position and not probe.is_light):
                raise NeedsValueError(value)
            self.guards[value] = Guard(probe, probe(self.host, self.arrays))
        return self.guards[value].expected
