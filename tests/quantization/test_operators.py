"""Each integer operator, in both roundings, on one-operator files."""

import numpy as np
import pytest

import ulna
from tests.quantization.files import MAKERS, drawn
from tests.quantization.inspection import assert_reproducible
from tests.support.backends import BACKENDS, assert_same, expected, run
from tests.support.tflite_files import run_litert
from ulna.passes.quantization import conversion, lower


@pytest.mark.parametrize("case", MAKERS)
def test_reference_rounding_gives_litert_bits(case):
    for seed in range(4):
        data, arrays = drawn(case, seed)
        (found,) = expected(ulna.read(data), arrays, "reference")
        assert_same(found, run_litert(data, arrays, reference=True)[0], what=f"seed {seed}")


@pytest.mark.parametrize("case", MAKERS)
def test_nearest_rounding_is_the_real_operator_rounded(case, monkeypatch):
    data, arrays = drawn(case, 4)
    graph = ulna.read(data)
    assert_reproducible(graph, "nearest")
    (found,) = expected(graph, arrays)
    monkeypatch.setattr(
        lower, "lowerings_for", lambda op, rounding, preferred: [conversion.float_fallback]
    )
    (real,) = expected(graph, arrays)
    distance = np.abs(found.astype(np.float64) - real)
    assert distance.max() <= (found.dtype.kind in "iu")
    # Only what lies on a tie may fall the other way: up to half of the means of two elements.
    assert distance.mean() <= (0.5 if case.startswith(("AVERAGE", "CONV_2D_NEAR")) else 0.05)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "reference"])
@pytest.mark.parametrize("rounding", ["nearest", "reference"])
@pytest.mark.parametrize("case", MAKERS)
def test_every_backend_gives_the_same_bits(case, rounding, backend):
    data, arrays = drawn(case, 5)
    graph = ulna.read(data)
    (found,) = run(graph, arrays, backend, rounding=rounding)
    assert_same(found, expected(graph, arrays, rounding)[0])
