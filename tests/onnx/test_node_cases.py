"""ONNX's own node cases, in generated code.

`ULNA_ONNX_OPERATORS=Conv,Gemm` keeps the cases made of those operators alone, or with a leading
`+`, all that use one. `ULNA_TEST_BACKEND=reference` runs them on another backend.
"""

import os

import pytest

from tests.support.onnx_cases import assert_matches, node_cases
from tests.support.onnx_text import load
from ulna.errors import UnsupportedError

BACKEND = os.environ.get("ULNA_TEST_BACKEND", "cpu")
# ONNX and ONNX Runtime give different results for it, so Ulna gives neither.
REFUSED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}


def chosen(case):
    names = os.environ.get("ULNA_ONNX_OPERATORS", "")
    wanted = set(names.lstrip("+").split(","))
    return not names or (case.operators & wanted if names[0] == "+" else case.operators <= wanted)


@pytest.mark.parametrize("case", list(filter(chosen, node_cases())), ids=lambda case: case.name)
@pytest.mark.slow
def test_node_case(case):
    if case.name in REFUSED:
        with pytest.raises(UnsupportedError):
            load(case.model)
        return
    outputs = load(case.model, backends=[BACKEND]).run(*case.inputs)
    for actual, expected in zip(outputs.values(), case.outputs, strict=True):
        assert_matches(actual, expected, case.rtol, case.atol)


def test_no_case_is_lost():
    assert len(node_cases()) == 2128 + 13
