"""Resize against positions that are worked out by hand."""

import numpy as np
import pytest

from ulna.errors import ModelError
from ulna.ir.dims import as_atom, symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value
from ulna.ir.rewrite import specialize
from ulna.ir.types import FLOAT32, INT8, Quantization, TensorType
from ulna.ops.evaluation import evaluate
from ulna.ops.resize import Resize

RAMP = np.arange(9, dtype=np.float32).reshape(1, 3, 3, 1)
STEPS = np.arange(7)
POSITIONS = {
    "asymmetric": STEPS * 3 / 7,
    "half_pixel": (STEPS + 0.5) * 3 / 7 - 0.5,
    "half_pixel_symmetric": (STEPS + 0.5) * 3 / 7 - 0.5,
    "pytorch_half_pixel": (STEPS + 0.5) * 3 / 7 - 0.5,
    "tf_half_pixel_for_nn": (STEPS + 0.5) * 3 / 7,
    "align_corners": STEPS / 3,
    "tf_crop_and_resize": STEPS / 3,
}
ROUNDINGS = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def resized_ramp(symbolic, **parameters):
    """The 3x3 ramp at 7x7, decomposed either before its size is known or after."""
    size = symbol("size") if symbolic else 3
    op = Resize((1, 2), (2 * size + 1,) * 2, divides=True, **parameters)
    graph = Graph.trace(op.decompose, [TensorType((1, size, size, 1), FLOAT32)])
    graph = specialize(graph, {as_atom(size): 3}) if symbolic else graph
    return evaluate(graph, [RAMP])[0][0, :, :, 0]


def ramp_at(positions):
    inside = np.clip(positions, 0, 2)
    return 3 * inside[:, None] + inside


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("convention", POSITIONS)
def test_each_convention_reads_its_own_positions(convention, symbolic):
    positions = POSITIONS[convention]
    linear = resized_ramp(symbolic, convention=convention)
    np.testing.assert_allclose(linear, ramp_at(positions), atol=1e-5)
    for name, rounded in ROUNDINGS.items():
        nearest = resized_ramp(symbolic, method="nearest", convention=convention, rounding=name)
        np.testing.assert_array_equal(nearest, ramp_at(rounded(positions)))


@pytest.mark.parametrize("size", [5, symbol("size")])
def test_a_whole_factor_only_moves_elements(size):
    op = Resize((1, 2), (2 * size, 3 * size), "nearest", "asymmetric")
    graph = Graph.trace(op.decompose, [TensorType((1, size, size, 4), FLOAT32)])
    assert {node.op.name for node in graph.nodes} == {"Broadcast", "Reshape"}


def test_only_nearest_keeps_quantization():
    x = Value(TensorType((1, 3, 3, 1), INT8, Quantization(INT8, 0.5, 3)))
    assert Resize((1, 2), (7, 7), "nearest")(x).quantization == x.quantization
    assert Resize((1, 2), (7, 7), "linear")(x).dtype == FLOAT32


def test_an_empty_axis_cannot_grow():
    with pytest.raises(ModelError, match="empty axis"):
        Resize((0,), (4,))(Value(TensorType((0,), FLOAT32)))
