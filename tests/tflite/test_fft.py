import numpy as np
import pytest

from tests.support.backends import BACKENDS, Compiled, run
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
    declared = TensorType((symbol("rows"), symbol("length", 1)), np.dtype("float32"))
    real = Compiled(Graph.trace(lambda x: dft(x, None, 1, onesided=True), [declared]), backend)
    for length in (1, 21, 128, 129, 256, 257, 1000, 12_000):
        x = signal(3, length)
        assert_close(real(x), np.fft.rfft(x.astype("float64")))


@pytest.mark.slow
def test_the_inverse_of_a_complex_signal_of_symbolic_length(backend):
    declared = TensorType((symbol("length", 1), 2), np.dtype("float64"))
    graph = Graph.trace(lambda a, b: dft(a, b, 0, inverse=True), [declared] * 2)
    inverse = Compiled(graph, backend)
    for length in (7, 607, 4097):
        x = signal(2, length, 2, dtype="float64")
        assert_close(inverse(*x), np.fft.ifft(x[0] + 1j * x[1], axis=0), 1e-13)
