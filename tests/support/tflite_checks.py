"""Holding Ulna to LiteRT on a small file."""

from dataclasses import dataclass, field

import numpy as np
import pytest

import ulna
from tests.support.backends import BACKENDS
from tests.support.tflite_files import LiteRT, Operator, Subgraph, Tensor, write

on_each_backend = pytest.mark.parametrize("backend", BACKENDS)


def numbers(shape, dtype="float32", low=None, high=None, seed=0):
    """Seeded. By default floats are from -2 to 2, and wide integers from -20 to 20."""
    random, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind == "c":
        return (numbers(shape, seed=seed) + 1j * numbers(shape, seed=seed + 99)).astype(dtype)
    if dtype.kind == "f":
        ends = (-2, 2) if low is None else (low, high)
        return np.asarray(random.uniform(*ends, shape), dtype)
    if low is None:
        whole = np.iinfo(dtype)
        low, high = (whole.min, whole.max) if dtype.itemsize <= 2 else (max(whole.min, -20), 20)
    return np.asarray(random.integers(low, high, shape, dtype, endpoint=True))


@dataclass(eq=False)
class Given(Tensor):
    """An input that is fed `values`, or else numbers from `low` to `high`."""

    values: object = None
    low: float | None = None
    high: float | None = None

    def array(self, seed):
        if self.values is not None:
            return np.array(self.values, self.dtype)
        return numbers(self.shape, self.dtype, self.low, self.high, seed)


def typed(dtype, spread=1):
    """Tensor fields for a dtype. "qint8" and its like are quantized, to +-2 times `spread`."""
    if not dtype.startswith("q"):
        return {"dtype": dtype}
    zero_point = {"qint8": -3, "quint8": 120, "qint16": 0}[dtype]
    scale = spread / (16000 if dtype == "qint16" else 61)
    return {"dtype": dtype[1:], "scale": scale, "zero_point": zero_point}


def x(*shape, dtype="float32", **fields):
    return Given(shape, **typed(dtype), **fields)


def fed(values, dtype="int32"):
    """A parameter that comes as an input."""
    return Given(np.shape(values), dtype, values=values)


def y(dtype="float32", spread=1, rank=0):
    return Tensor((1,) * rank, **typed(dtype, spread))


def weights(*shape, seed=0):
    return Tensor(data=numbers(shape, seed=seed + 50) * np.float32(0.3))


@dataclass
class Case:
    """Integers may be `steps` off, and floats `error` times the largest expected value."""

    name: str
    subgraphs: list
    steps: int = 0
    error: float = 1e-5
    runs: int = 1
    reference: bool = True
    options: dict = field(default_factory=dict)

    def check(self, backend):
        data = write(*self.subgraphs)
        oracle, model = LiteRT(data, self.reference), load(data, backend, **self.options)
        for run in range(self.runs):
            arrays = [x.array(10 * run + n) for n, x in enumerate(self.subgraphs[0].inputs)]
            assert_alike(model.run(*arrays), oracle.run(*arrays), self.steps, self.error)


def case(operator, inputs, outputs=None, options=None, intermediates=(), **checking):
    """One operator. Its one result is like its first input, unless `outputs` says otherwise."""
    first = next((tensor for tensor in inputs if isinstance(tensor, Tensor)), Tensor())
    like_first = Tensor((), first.dtype, scale=first.scale, zero_point=first.zero_point)
    outputs = outputs if isinstance(outputs, list) else [outputs or like_first]
    layer = Operator(operator, inputs, outputs, options, list(intermediates))
    return Case(f"{operator}-{first.dtype}", [Subgraph([layer])], **checking)


def load(data, backend, **options):
    return ulna.load(data, backends=[backend], rounding="reference", cache_dir=False, **options)


def assert_alike(outputs, expected, steps=0, error=1e-5):
    for actual, wanted in zip(outputs.values(), expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "fc":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(actual, wanted, rtol=0, atol=error * float(largest))
        else:
            assert np.abs(actual.astype(np.int64) - wanted).max(initial=0) <= steps, actual - wanted


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)
