"""Where a 16-bit model rounds."""

import numpy as np
import pytest

from tests.support.backends import BACKENDS, run
from ulna.ir.graph import Graph
from ulna.ir.types import FLOAT16, FLOAT32, TensorType
from ulna.ops.elementwise import cast

X = np.float16([[0.25, 1.5, 300]])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x + 2048)[:, ::-1] - 2048, [300, 1.5, 0.25]),
        (lambda x: x * x / x, [0.25, 1.5, 300]),
        (lambda x: cast(cast(x, FLOAT32) + 2048, FLOAT16) - 2048, [0, 2, 300]),
    ],
    ids=["across movement", "past the greatest half", "at a cast"],
)
def test_only_a_cast_rounds(function, expected, backend):
    (result,) = run(Graph.trace(function, [TensorType(X.shape, FLOAT16)]), [X], backend)
    np.testing.assert_array_equal(result, np.float16([expected]), strict=True)
