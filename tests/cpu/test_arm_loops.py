"""The inner loops for Arm keep their sums in registers and their multipliers busy."""

import pytest

from benchmarks.arm_estimates import CORES, LAYERS, inner_loop, share_of_pipes, spills
from tests.support.resources import tool_path
from ulna.ir.types import FLOAT32, INT8


@pytest.mark.parametrize("layer", LAYERS, ids=str)
@pytest.mark.parametrize("dtype", [FLOAT32, INT8], ids=str)
@pytest.mark.parametrize("isa", ["neon-dot", "neon-i8mm"])
def test_no_spills(isa, dtype, layer):
    loop = inner_loop(isa, dtype, layer)
    expected = "fmla" if dtype == FLOAT32 else "sdot" if isa == "neon-dot" else "smmla"
    assert expected in loop
    assert spills(loop) == 0


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("dtype", [FLOAT32, INT8], ids=str)
def test_multiply_adds_saturate_the_pipelines(dtype, core):
    loop = inner_loop(CORES[core][0], dtype, LAYERS[1])
    assert share_of_pipes(loop, core, tool_path("llvm-mca-22")) >= 0.85
