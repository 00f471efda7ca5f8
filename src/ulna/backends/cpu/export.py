"""Exports a graph as one object file, with its weights and C entry points."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ulna.backends.cpu.generate import GeneratedCode, generate_code
from ulna.backends.cpu.irbuilder.function import Function
from ulna.backends.cpu.irbuilder.instructions import Address
from ulna.backends.cpu.irbuilder.memory import Pointer, stack_memory
from ulna.backends.cpu.irbuilder.module import Module
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.isa import host
from ulna.backends.cpu.isa.registry import all_instruction_sets, instruction_set, names
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.native.layout import Context, Status
from ulna.errors import InputError, UnsupportedError
from ulna.ir.graph import Graph
from ulna.ir.types import INT32, INT64, UINT8, Array
from ulna.memory.plan import ALIGNMENT, aligned


def _targets() -> dict[str, tuple[str, ...]]:
    architectures = {isa.architecture.name: isa.architecture for isa in all_instruction_sets()}
    return {
        f"{name}-linux": tuple(dict.fromkeys([architecture.baseline, *reversed(names(name))]))
        for name, architecture in architectures.items()
    }


# Each target's instruction sets. The first, which all of its CPUs have, is the default.
TARGETS = _targets()
# The code addresses its constants with 32-bit offsets.
MOST_WEIGHT_BYTES = 2**31 - 2**26


class Target(NamedTuple):
    name: str
    isa: Isa

    @staticmethod
    def named(name: str | None, isa: str | None) -> Target:
        name = name or f"{host.architecture()}-linux"
        if name not in TARGETS:
            raise InputError(f"expected a target from {list(TARGETS)}, but got {name!r}")
        if (isa := isa or TARGETS[name][0]) not in TARGETS[name]:
            raise InputError(f"{name} has the instruction sets {list(TARGETS[name])}, not {isa!r}")
        return Target(name, instruction_set(isa, name.removesuffix("-linux")))


class Exported(NamedTuple):
    """The arena and the state need no alignment, because their sizes include room to align them."""

    code: bytes
    arena_bytes: int
    state_bytes: int
    weight_bytes: int


def export_graph(
    graph: Graph, target: Target, prefix: str, allows_float16: bool = False
) -> Exported:
    """Export an optimized, static-shape graph as `PREFIX_run(arena, [state], inputs, outputs)`.

    If the graph has state, the object also defines `PREFIX_reset(state)`.
    """
    ends = Graph.between(graph.arguments, graph.results)
    machine = Machine(target.isa, allows_float16=allows_float16)
    generated = generate_code(ends, machine, standalone=True)
    module, (weights,) = generated.module, generated.storage.weights()
    if weights.nbytes > MOST_WEIGHT_BYTES:
        raise UnsupportedError(f"an object holds at most {MOST_WEIGHT_BYTES} bytes of weights")
    sizes = (int(aligned(int(state.current.type.nbytes))) for state in graph.states)
    *offsets, state_bytes = itertools.accumulate(sizes, initial=0)
    first_state = np.zeros(state_bytes, np.uint8)
    for offset, state in zip(offsets, graph.states, strict=True):
        data = np.array(state.initial, state.current.dtype).tobytes()
        first_state[offset : offset + len(data)] = memoryview(data)
    constants = _Constants(module)
    _add_run(generated, graph, f"{prefix}_run", constants.add(weights), offsets, state_bytes)
    if graph.states:
        k = Function(module.isa, "p")
        _copy(k, _aligned(k, k.parameters[0]).address, constants.add(first_state), state_bytes)
        module.add(f"{prefix}_reset", k, exported=True)
    (code,) = module.object_files()
    return Exported(
        constants.filled(code),
        state_bytes + int(generated.storage.arena_bytes) + ALIGNMENT,
        state_bytes + ALIGNMENT if graph.states else 0,
        weights.nbytes,
    )


def _add_run(
    generated: GeneratedCode,
    graph: Graph,
    name: str,
    weights: Address,
    offsets: Sequence[int],
    state_bytes: int,
) -> None:
    """Define the run function.

    The next state is computed at the start of the arena, and copied back only if the run succeeds.
    """
    own = 2 if graph.states else 1
    k = Function(generated.module.isa, "p" * (own + len(graph.inputs) + len(graph.outputs)), True)
    arena, state = _aligned(k, k.parameters[0]), _aligned(k, k.parameters[own - 1])
    inputs, outputs = (
        k.parameters[own:][: len(graph.inputs)],
        k.parameters[own + len(graph.inputs) :],
    )
    ends = [*inputs, *map(state.at, offsets), *outputs, *map(arena.at, offsets)]
    addresses, context = stack_memory(k, INT64, len(ends)), stack_memory(k, INT64, Context.SIZES)
    for slot, address in enumerate(ends):
        addresses.put_address(slot, address)
    context.put(0, k.constant(0, INT64, int(Context.SIZES)))
    context.put_address(Context.ARENA, arena.at(state_bytes))
    context.put_address(Context.WEIGHTS, weights)
    status = k.call_for(INT64, generated.run, context.address, addresses.address)
    failed = status.differs(Status.DONE)
    if graph.states:
        with k.when(~failed):
            _copy(k, state.address, arena.address, state_bytes)
    generated.module.add(name, k, failed.to(INT64), exported=True)


def _aligned(k: Function, address: Address) -> Pointer:
    """Round `address` up to the alignment, using only its low 32 bits, which every target has."""
    word = stack_memory(k, INT64, 1)
    word.put_address(0, address)
    gap = -word.as_type(INT32).vector(0) & ALIGNMENT - 1
    return Pointer(k, address, UINT8) + k.index(gap, ALIGNMENT)


def _copy(k: Function, target: Address, source: Address, size: int) -> None:
    for line in k.loop(size // ALIGNMENT):
        data = Pointer(k, source, UINT8).vector(line * ALIGNMENT, ALIGNMENT)
        Pointer(k, target, UINT8).put(line * ALIGNMENT, data)


class _Constants:
    """Patches weights into the object file, since as LLVM text they would triple in size.

    The module only reserves room for each array, and marks that room with a hash.
    """

    def __init__(self, module: Module) -> None:
        self._module = module
        self._marked: dict[bytes, Array] = {}

    def add(self, data: Array) -> Address:
        digest = hashlib.sha256(bytes([len(self._marked)]))
        digest.update(data.data)
        self._marked[digest.digest()] = data
        return self._module.add_constant(digest.digest(), data.nbytes)

    def filled(self, code: bytes) -> bytes:
        filled = bytearray(code)
        for mark, data in self._marked.items():
            start = code.index(mark)
            filled[start : start + data.nbytes] = data.data
        return bytes(filled)
