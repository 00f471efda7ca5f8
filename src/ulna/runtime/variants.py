"""The compilations of one graph: for its first sizes, for any sizes, and for those that recur."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ulna.backends.interface import Sizes
from ulna.errors import InputError, ModelError, UlnaError, UndecidedError
from ulna.ir.dims import Symbol
from ulna.ir.types import Array
from ulna.limits import bounded
from ulna.logs import log
from ulna.runtime.collector import collecting_seldom
from ulna.runtime.context import Context
from ulna.runtime.executable import Executable, Settled
from ulna.runtime.locks import new_lock
from ulna.runtime.program import Program
from ulna.runtime.progress import show_progress
from ulna.runtime.runner import Allocate, KernelProfile, Runner, allocate_fresh, ticks
from ulna.runtime.sizes import evaluator

if TYPE_CHECKING:
    from ulna.ir.graph import Graph
    from ulna.ir.nodes import Node, Value

Values: TypeAlias = tuple[int, ...]

# Each specialisation has its own packed weights, so their size limits the number that are kept.
SPECIAL_BYTES = 256 << 20
FEWEST_SPECIAL, MOST_SPECIAL = 2, 32
# The number of sizes on generic code whose time is being added up.
WATCHED_SIZES = 512
# A size is specialised once it has run for this many times as long as a compilation takes.
PAYBACK = 2.0
# About how long loading from the cache takes, as a share of compiling.
_LOAD_SHARE = 0.1
# By this run, a graph that expects other sizes has its generic code, so a warm-up is complete.
WARM_UP_RUNS = 3
_LEAST_COMPILE_SECONDS = 0.02
# To say where layers run before any run, sizes that the model accepts are sought among these.
_TYPICAL_SIZES = (1, 32, 3, 64, 224)
_MOST_GUESSES = 1000
_layout = attrgetter("shape", "dtype")


class Outline(NamedTuple):
    """What must be known of a graph without reading it. With `varies`, its sizes will change."""

    symbols: tuple[Symbol, ...]
    varies: bool


class _Watched(Runner):
    """A size on generic code, which is due to be specialised once it has run for `allowance`."""

    def __init__(self, program: Program, sizes: Sizes, allowance: float) -> None:
        super().__init__(program, sizes)
        self.allowance, self.seconds = allowance, 0.0

    def call(self, arrays: tuple[Array, ...], context: Context) -> None:
        started = time.perf_counter()
        Runner.call(self, arrays, context)
        self.seconds += time.perf_counter() - started
        if self.seconds > self.allowance:
            context.shortcuts.clear()


class Variants(Executable):
    """`graph` is called for each compilation, and `key` names it in the disk cache."""

    def __init__(
        self, graph: Callable[[], Graph], outline: Outline, context: Context, key: str | None
    ) -> None:
        symbols, varies = outline
        self._graph, self._symbols, self._context, self._key = graph, symbols, context, key
        self._special: dict[Values, Runner | Executable] = {}
        self._watched: dict[Values, _Watched] = {}
        self._generic: Program | None = None
        self._tried_generic = not symbols
        self._runs_until_generic = WARM_UP_RUNS if varies and symbols else 0
        self._compile_seconds = _LEAST_COMPILE_SECONDS
        self._patience = 1.0
        self._postponed: Values | None = None
        # Runs at sizes that have code go on while another size is being compiled.
        self._tables, self._compiling = new_lock(), new_lock()

    def run(
        self,
        arguments: Sequence[Array],
        sizes: Sizes,
        allocate: Allocate = allocate_fresh,
        profile: list[KernelProfile] | None = None,
    ) -> list[Array]:
        values = self._values(sizes)
        code = self._special.get(values) or self._code(values)
        if self._runs_until_generic > 0:
            self._runs_until_generic -= 1
            if self._runs_until_generic <= 0:
                self._generic_program()
        if not isinstance(code, Runner):
            code.used = next(ticks)
            return code.run(arguments, sizes, allocate, profile)
        if [*map(_layout, arguments)] != code.arguments:
            given = [f"{array.dtype}{list(array.shape)}" for array in arguments]
            expected = [f"{dtype}{list(shape)}" for shape, dtype in code.arguments]
            raise InputError(f"part of the model expected {expected}, but got {given}")
        results = code.run(arguments, self._context, allocate, profile)
        if isinstance(code, _Watched) and code.seconds > code.allowance:
            self._replace(values, code)
        return results

    def _replace(self, values: Values, watched: _Watched) -> None:
        # The wait may have been doubled since this size was first seen.
        watched.allowance = self._allowance(values)
        if watched.seconds > watched.allowance:
            watched.seconds = 0
            # The generic code is still right if, say, the file can no longer be read.
            with suppress(UlnaError):
                self._specialise(values)

    def _allowance(self, values: Values) -> float:
        share = _LOAD_SHARE if self._is_cached(values) else 1
        return PAYBACK * self._patience * share * self._compile_seconds

    def prepare(self, sizes: Sizes) -> bool:
        if known := all(symbol in sizes for symbol in self._symbols):
            self._specialise(self._values(sizes))
        return known

    def specialised(self, sizes: Sizes) -> Runner | None:
        code = self._special.get(self._values(sizes))
        return code if isinstance(code, Runner) else None

    def settled(self, arguments: Sequence[Array], sizes: Sizes) -> Settled | None:
        if self._runs_until_generic > 0 or self._postponed is not None:
            return None
        runner = self.specialised(sizes) or self._watched.get(self._values(sizes))
        return Settled(runner) if runner else None

    def runners(self) -> Iterator[Runner]:
        _, code = self._representative()
        return code.runners() if isinstance(code, Executable) else iter([code])

    def placed(self, arguments: Sequence[Value], backends: dict[Node, str]) -> list[Value]:
        from ulna.runtime.compiler import lower, place_nodes

        values, code = self._representative()
        if isinstance(code, Executable):
            return code.placed(arguments, backends)
        known = None if code.program.symbols else values
        lowered = lower(self._graph(), known, self._context)
        return place_nodes(lowered.graph, arguments, self._context, backends)

    def _values(self, sizes: Sizes) -> Values:
        try:
            return tuple(map(sizes.__getitem__, self._symbols)) if self._symbols else ()
        except KeyError as error:
            raise ModelError(f"nothing in the model gives the size {error} a value") from None

    def _representative(self) -> tuple[Values, Runner | Executable]:
        if used := [item for item in (self._watched | self._special).items() if item[1].used]:
            return max(used, key=lambda item: item[1].used)
        choices = [[int(max(size, s.low)) for size in _TYPICAL_SIZES] for s in self._symbols]
        alike = list(zip(*choices, strict=True)) or [()]
        for values in [*alike, *itertools.islice(itertools.product(*choices), _MOST_GUESSES)]:
            if runner := self._on_generic(values):
                return values, runner
        for values in alike:
            with suppress(InputError):
                return values, self._specialise(values)
        raise InputError(f"run the model first, or give input_shapes, to fix {list(self._symbols)}")

    def _code(self, values: Values) -> Runner | Executable:
        postponed, self._postponed = self._postponed, None
        if values == postponed:
            return self._specialise(values)
        return self._watched.get(values) or self._for_new_size(values)

    def _for_new_size(self, values: Values) -> Runner | Executable:
        if len(self._special) < FEWEST_SPECIAL and self._is_cached(values):
            return self._specialise(values)
        if not self._special and not any(each.used for each in self._watched.copy().values()):
            if not self._is_cached(None):
                return self._specialise(values)
            # The first result need not wait. The size is specialised if the next run has it too.
            self._postponed = values
        return self._on_generic(values) or self._specialise(values)

    def _on_generic(self, values: Values) -> Runner | None:
        program = self._generic_program()
        if program is None:
            return None
        sizes = dict(zip(program.symbols, values, strict=True))
        in_range = all(symbol.low <= size <= symbol.high for symbol, size in sizes.items())
        if not (in_range and evaluator(sizes).satisfies(program.conditions)):
            return None
        runner = _Watched(program, sizes, self._allowance(values))
        with self._tables:
            if len(self._watched) >= WATCHED_SIZES:
                del self._watched[_stalest(self._watched)]
            self._watched[values] = runner
        return runner

    def _generic_program(self) -> Program | None:
        if not self._tried_generic:
            with self._compiling:
                if not self._tried_generic:
                    self._generic = self._compile_generic()
                    self._tried_generic, self._runs_until_generic = True, 0
        return self._generic

    def _compile_generic(self) -> Program | None:
        try:
            program = self._compile(None)
        except UlnaError as error:
            log(__name__).info("each size will be compiled on its own: %s", error)
            return None
        assert isinstance(program, Program)
        return program

    def _specialise(self, values: Values) -> Runner | Executable:
        with self._compiling:
            if code := self._special.get(values):
                return code
            try:
                compiled = self._compile(values)
            except ModelError as error:
                if not values:
                    raise
                sizes = dict(zip(self._symbols, values, strict=True))
                raise InputError(f"the model cannot run with {sizes}: {error}") from None
            code = Runner(compiled, {}) if isinstance(compiled, Program) else compiled
            weight = compiled.held_bytes if isinstance(compiled, Program) else 0
            room = min(max(SPECIAL_BYTES // (weight + 1), FEWEST_SPECIAL), MOST_SPECIAL)
            with self._tables:
                self._watched.pop(values, None)
                code.used = next(ticks)
                self._special[values] = code
                if len(self._special) > room:
                    del self._special[_stalest(self._special)]
                    self._context.memory.unbind()
                    # Sizes that take turns must not push each other out for ever.
                    self._patience *= 2
            self._context.shortcuts.clear()
            return code

    def _is_cached(self, values: Values | None) -> bool:
        return self._context.cache.has(self._entry(values))

    def _entry(self, values: Values | None) -> str | None:
        return self._key and f"{self._key} at {values}"

    def _compile(self, values: Values | None) -> Program | Executable:
        cache, entry = self._context.cache, self._entry(values)
        program: Program | None = cache.load(entry)
        if program is None:
            with show_progress(), collecting_seldom(), bounded("compiling the model"):
                compiled = self._compile_anew(values)
            if isinstance(compiled, Executable):
                return compiled
            # A failure may not happen again, so what came of it is not kept.
            program = compiled if compiled.had_failure else cache.store(entry, compiled)
        self._compile_seconds = max(self._compile_seconds, program.seconds)
        return program

    def _compile_anew(self, values: Values | None) -> Program | Executable:
        from ulna.runtime.compiler import compile_program, lower
        from ulna.runtime.contents import has_host_nodes
        from ulna.runtime.stages import executable

        self._context.counts.add("compilations")
        lowered = lower(self._graph(), values, self._context)
        if not has_host_nodes(lowered.graph):
            return compile_program(lowered, self._context)
        if values is None:
            raise UndecidedError("an operator decomposes into a host operator")
        stages = executable(lowered.graph, self._context, self._entry(values))
        stages.prepare({})
        return stages


def _stalest(table: Mapping[Values, Runner | Executable]) -> Values:
    return min(table.items(), key=lambda item: item[1].used)[0]
