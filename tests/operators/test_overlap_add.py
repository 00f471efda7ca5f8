import numpy as np
import pytest

from tests.support.backends import BACKENDS, run
from ulna.ir.graph import Graph
from ulna.ir.types import FLOAT32, TensorType
from ulna.ops.sampling import OverlapAdd


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("stride", "dilation"), [(3, 1), (1, 3)])
def test_three_axes_with_strides_dilations_and_pads(stride, dilation, backend):
    pads = (0, 0), (1, 0), (1, 1)
    op = OverlapAdd((5, 5, 3), (2, 3, 2), (1, 2, stride), pads, (2, 1, dilation))
    patches = np.random.default_rng(0).integers(0, 99, (2, 2, 2, 3, 2, 3, 2, 2)).astype(FLOAT32)
    padded = np.zeros((2, 2, 5, 6, 5), FLOAT32)
    for a, b, c, i, j, k in np.ndindex(patches.shape[2:]):
        padded[..., 2 * a + i, b + 2 * j, dilation * c + stride * k] += patches[
            ..., a, b, c, i, j, k
        ]
    x = patches.reshape(2, 2, 12, 12)
    (image,) = run(Graph.trace(op, [TensorType(x.shape, FLOAT32)]), [x], backend)
    np.testing.assert_array_equal(image, padded[..., 1:, 1:-1])
