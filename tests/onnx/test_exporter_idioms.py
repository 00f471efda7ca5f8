"""The roundabout ways in which exporters spell common layers."""

import numpy as np
import pytest

from tests.support.onnx_operator import normal
from tests.support.onnx_text import check, load, operators_of, parsed
from ulna.ops.movement import Transpose

GROUP_NORM = """
g (float[n, h, w, 6] x, float[{groups}] scale, float[{groups}] bias) => (float[n, h, w, 6] y) {{
    image = Transpose <perm = [0, 3, 1, 2]> (x)
    grouping = Constant <value_ints = [0, {groups}, -1]> ()
    grouped = Reshape (image, grouping)
    normal = InstanceNormalization (grouped, scale, bias)
    shape = Shape (image)
    restored = Reshape (normal, shape)
    y = Transpose <perm = [0, 2, 3, 1]> (restored)
}}"""


@pytest.mark.parametrize("groups", [1, 2, 4, 6])
def test_group_norm_through_instance_norm_stays_channels_last(groups):
    runs = [(normal(*x, 6), normal(groups), normal(groups)) for x in ((2, 4, 5), (1, 3, 2))]
    graph, _ = check(GROUP_NORM.format(groups=groups), *runs).optimized_graph()
    # Four groups cut across the six channels.
    assert any(isinstance(node.op, Transpose) for node in graph.nodes) == (groups == 4)


@pytest.mark.parametrize(("start", "end"), [(-1, 2**63 - 1), (0, 1), (1, 2), (-2, -1)])
def test_one_sliced_place_broadcasts_in_generic_code(start, end):
    text = f"""
    g (float[n, 3] x) => (float[n, 3] y) {{
        start = Constant <value_ints = [{start}]> ()
        end = Constant <value_ints = [{end}]> ()
        row = Slice (x, start, end)
        y = Sub (x, row)
    }}"""
    model = check(text, *([normal(n, 3)] for n in (2, 3, 5, 9)))
    assert model.compilations == 1
    assert model.run(normal(0, 3))["y"].shape == (0, 3)


def test_padding_to_a_multiple_is_a_formula():
    """As tf2onnx writes it: remainders by division, and vectors that are split and joined."""
    text = """
    main (float[n] x) => (float[?] y, float[?] z) <int64[1] k = {4}, int64[1] six = {6}> {
        size = Shape(x)
        whole = Div(size, k)
        covered = Mul(whole, k)
        over = Sub(size, covered)
        gap = Sub(k, over)
        lacking = Mod <fmod = 1> (gap, k)
        short = Sub(size, six)
        signed = Div(short, k)
        both = Concat <axis = 0> (lacking, signed)
        first, second = Split <num_outputs = 2> (both)
        pads = Concat <axis = 0> (second, first)
        y = Pad(x, both)
        z = Pad(x, pads)
    }"""
    check(text, *[[normal(n)] for n in (2, 3, 8, 11)])
    assert "DefineSizes" not in operators_of(text)


def test_the_phase_of_a_steady_frame_is_a_number():
    text = """
    main (float[1, n, 1] x) => (float[] phase)
        <int64 step = {5}, int64 length = {20}, int64 zero = {0}, int64 one = {1}> {
        spectrum = STFT(x, step, , length)
        real = Gather <axis = 3> (spectrum, zero)
        imaginary = Gather <axis = 3> (spectrum, one)
        slope = Div(imaginary, real)
        phase = Atan(slope)
    }"""
    (phase,) = load(parsed(text, 17)).run(np.ones((1, 30, 1), np.float32)).values()
    assert np.isfinite(phase).all()
