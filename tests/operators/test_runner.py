"""The runner that the suite stands on notices each kind of misbehaviour."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from tests.support.backends import Case, assert_same, check
from ulna.backends.reference.workload import ReferenceWorkload
from ulna.ir.graph import Graph
from ulna.ir.types import FLOAT32, TensorType


def overrun(x, y):
    as_strided(y, (6,))[:] = -np.append(x, 0)


def change_the_argument(x, y):
    y[:] = np.negative(x, out=x)


def skip_the_tail(x, y):
    y[:4] = -x[:4]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (overrun, "bytes after result 0"),
        (change_the_argument, "an argument was changed"),
        (skip_the_tail, "1 of 5 are wrong"),
    ],
)
def test_a_faulty_workload_fails(monkeypatch, fault, message):
    monkeypatch.setattr(ReferenceWorkload, "run", lambda self, x, y, sizes: fault(*x, *y))
    graph = Graph.trace(lambda x: -x, [TensorType((5,), FLOAT32)])
    with pytest.raises(AssertionError, match=message):
        check(Case("minus", graph, [[np.ones(5, np.float32)]]), "reference")


@pytest.mark.parametrize("pair", [(1, 1.00001), (np.nan, 1), (np.inf, -np.inf), (3e38, np.inf)])
def test_floats_that_differ_fail(pair):
    with pytest.raises(AssertionError):
        assert_same(*np.float32(pair), ulps=32, summed=True)
