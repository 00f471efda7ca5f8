import numpy as np
import pytest

from tests.support.backends import BACKENDS, run
from ulna.ir.dims import symbol
from ulna.ir.graph import Graph
from ulna.ir.types import TensorType
from ulna.ops.fft import dft, inverse_real_dft

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
# Direct, factored, a direct prime, a prime by convolution, and twice factored.
LENGTHS = [1, 6, 400, 131, 607, 2 * 16384]


def signal(*shape, dtype="float32"):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def computed(function, arrays, backend, shape=None):
    types = [TensorType(shape or array.shape, array.dtype) for array in arrays]
    return run(Graph.trace(function, types), arrays, backend)


def assert_close(parts, expected, precision=2e-6):
    assert parts[0].shape == expected.shape
    assert np.linalg.norm(parts[0] + 1j * parts[1] - expected) <= precision * np.linalg.norm(
        expected
    )


@pytest.mark.parametrize("length", LENGTHS)
def test_a_real_signal(backend, length):
    x = signal(2, length)
    parts = computed(lambda x: dft(x, None, 1, onesided=True), [x], backend)
    assert_close(parts, np.fft.rfft(x.astype("float64")))


@pytest.mark.parametrize("length", [5, 192, 607])
def test_the_inverse_of_a_cut_or_padded_complex_signal(backend, length):
    x = signal(2, 200, 3, dtype="float64")
    parts = computed(lambda a, b: dft(a, b, 0, length, inverse=True), list(x), backend)
    assert_close(parts, np.fft.ifft(x[0] + 1j * x[1], length, 0), 1e-13)


@pytest.mark.parametrize("length", [1, 2, 9, 256])
def test_the_inverse_of_half_a_spectrum(backend, length):
    x = signal(2, 3, length // 2 + 1)
    (result,) = computed(lambda a, b: inverse_real_dft(a, b, 1, length), list(x), backend)
    assert_close([result, 0], np.fft.irfft(x[0] + 1j * x[1], length))


def test_a_symbolic_length(backend):
    x, shape = signal(3, 21), (symbol("rows", 1), symbol("length", 1))
    parts = computed(lambda x: dft(x, None, 1, onesided=True), [x], backend, shape)
    assert_close(parts, np.fft.rfft(x))
