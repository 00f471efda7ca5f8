"""`MatMulNBits` with `accuracy_level=4`, beside ONNX Runtime's float32 result."""

import numpy as np
import pytest

import ulna
from tests.support.onnx_operator import Operator, stored


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros", "dtype"),
    [(4, 32, False, "f4"), (4, 128, True, "f2"), (8, 32, True, "f4"), (8, 16, False, "f4")],
)
def test_only_level_4_rounds_the_inputs_and_within_the_documented_error(
    bits, block, has_zeros, dtype
):
    rng, columns, depth = np.random.default_rng(0), 40, 200
    blocks = -(-depth // block)
    x = rng.standard_normal((2, 5, depth)).astype(dtype)
    codes = rng.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8)
    zeros = rng.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)
    scales, bias = rng.normal(0, 0.01, (columns, blocks)), rng.standard_normal(columns)
    weights = stored(codes), stored(scales, dtype), stored(zeros) if has_zeros else None
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}

    def layer(level):
        inputs = x, *weights, None, stored(bias, dtype)
        return Operator("com.microsoft.MatMulNBits", 21, *inputs, accuracy_level=level, **sizes)

    def error(found):
        return np.linalg.norm(np.float64(found) - exact) / np.linalg.norm(exact)

    exact = np.float64(layer(1).expected()[0])
    found, unrounded = (ulna.load(layer(level).model()).run(x)["y0"] for level in (4, 1))
    assert found.dtype == dtype
    assert error(unrounded) < 1e-3 < error(found) < 8e-3
