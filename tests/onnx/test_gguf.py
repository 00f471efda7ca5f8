"""Each GGUF format beside ONNX's reference implementation, as ONNX Runtime has none."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support.onnx_operator import Operator, integers
from ulna.formats.onnx.operators.casts import PACKED_FORMATS
from ulna.ops.gguf import FORMATS


@pytest.mark.parametrize("name", PACKED_FORMATS)
def test_random_blocks(name):
    numbers = FORMATS[name].length
    data = integers(0, 255, 3 * FORMATS[name].size, dtype=np.uint8)
    operator = Operator("DequantizePacked", 29, data, format=f"gguf:{name}", shape=[3, numbers])
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(operator.model()).run(None, operator.feed)
    np.testing.assert_allclose(operator.run()[0], expected, rtol=1e-5)
