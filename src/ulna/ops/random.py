"""Random numbers, from the counter-based generator Philox 4x32.

A generator is a uint64 vector of a counter, a stream number and a key. The graph keeps it as a
hidden `State`. So each run draws new numbers, passes can neither fold nor merge the draws, and
`reset()` restarts the sequence.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable

import numpy as np

from ulna.ir.conditions import require, require_at_most
from ulna.ir.dims import Dim, ceil_div, product
from ulna.ir.graph import State
from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import FLOAT32, FLOAT64, INT64, UINT32, UINT64, Array, TensorType
from ulna.ops.elementwise import Bitcast, as_value, cast, maximum, minimum, unary
from ulna.ops.movement import as_dims, iota, narrow, reshape
from ulna.ops.rearrange import stack
from ulna.ops.reduction import Cumulative, reduce

GENERATOR = TensorType((3,), UINT64)

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10


def _halves(x: Value) -> tuple[Value, Value]:
    return cast(x, UINT32), cast(x >> 32, UINT32)


class RandomBits(Op):
    """`[blocks, 4]` uniform uint32 numbers from a generator, and the advanced generator."""

    blocks: Dim

    def decompose(self, generator: Value) -> tuple[Value, Value]:
        require(generator.type == GENERATOR, f"the generator must be {GENERATOR}")
        positions = generator[0] + cast(iota(self.blocks, INT64), UINT64)
        words, keys = (*_halves(positions), *_halves(generator[1])), _halves(generator[2])
        for _ in range(_ROUNDS):
            low_0, high_0 = _halves(cast(words[0], UINT64) * _MULTIPLIERS[0])
            low_1, high_1 = _halves(cast(words[2], UINT64) * _MULTIPLIERS[1])
            words = high_1 ^ words[1] ^ keys[0], low_1, high_0 ^ words[3] ^ keys[1], low_0
            keys = keys[0] + _KEY_STEPS[0], keys[1] + _KEY_STEPS[1]
        advance = constant([1, 0, 0], UINT64) * as_value(self.blocks, UINT64)
        return stack(words, 1), generator + advance


def seeded(seed: int | None, stream: int = 0) -> Array:
    """A generator's initial state. Without a seed, the key comes from the operating system."""
    key = int.from_bytes(os.urandom(8)) if seed is None else seed
    return np.array([0, stream % 2**64, key % 2**64], UINT64)


class Random:
    """Builds a sequence of draws. `generator` is the generator's state after the draws so far."""

    def __init__(self, generator: Value | None = None) -> None:
        self._first = self.generator = generator or Value(GENERATOR)

    def state(self, name: str, initial: Array) -> State:
        """The entry for `Graph.states`. Call it after the last draw, if no generator was given."""
        return State(name, self._first, self.generator, initial)

    def _fractions(self, count: Dim) -> Value:
        """At least `count` float32 numbers in [0, 1), as `[blocks, 4]`."""
        bits, self.generator = RandomBits(ceil_div(count, 4)).apply([self.generator]).outputs
        return Bitcast(FLOAT32)(bits & 0x7FFFFF | 0x3F800000) - 1

    def uniform(self, shape: Iterable[Dim]) -> Value:
        """float32, from 0 up to but not including 1."""
        sizes = as_dims(shape)
        return _first(self._fractions(product(sizes)), sizes)

    def normal(self, shape: Iterable[Dim]) -> Value:
        """float32 with mean 0 and standard deviation 1, by the Box-Muller transform."""
        sizes = as_dims(shape)
        fractions = self._fractions(product(sizes))
        pairs = reshape(fractions, (2 * fractions.shape[0], 2))
        radius = unary("sqrt", unary("log", maximum(pairs[:, 0], 1e-7)) * -2)
        angle = pairs[:, 1] * (2 * math.pi)
        return _first(stack([radius * unary(f, angle) for f in ("sin", "cos")], 1), sizes)

    def multinomial(self, logits: Value, count: Dim) -> Value:
        """`[batch, count]` int64 classes, sampled from the softmax of `[batch, classes]` logits."""
        require(logits.rank == 2, "the logits must be [batch, classes]")
        batch, classes = logits.shape
        require_at_most(1, classes, "there must be a class")
        weights = unary("exp", cast(logits, FLOAT32) - cast(reduce("max", logits, [1]), FLOAT32))
        totals = Cumulative("add", 1)(cast(weights, FLOAT64))
        drawn = cast(self.uniform((batch, count)), FLOAT64) * narrow(totals, 1, classes - 1, 1)
        passed = cast(totals[:, None] <= drawn[..., None], INT64)
        return minimum(reduce("add", passed, [2], keep=False), classes - 1)


def _first(numbers: Value, shape: tuple[Dim, ...]) -> Value:
    flat = reshape(numbers, [numbers.type.size])
    return reshape(narrow(flat, 0, 0, product(shape)), shape)
