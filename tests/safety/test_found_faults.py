"""Faults that mutated and extreme models brought out, each cut down to its kind."""

import numpy as np
import pytest

import ulna
from tests.safety.confinement import in_a_child
from tests.safety.extremes import model, node
from tests.support.onnx_text import parsed
from ulna.backends.cpu.isa import registry


def load(text, **options):
    data = parsed(text).SerializeToString()
    return ulna.load(data, backends=["cpu"], cache_dir=False, threads=1, **options)


@pytest.mark.parametrize("isa", registry.available())
def test_the_largest_of_a_few_wide_integers(isa):
    text = """main (int64[5] a, int64[7] b) => (int64[1] y) {
        high = ReduceMax(a)  low = ReduceMin(b)  y = Sub(high, low)
    }"""
    assert load(text, isa=isa).run(np.arange(5), -np.arange(7))["y"] == 10


def test_quantizing_looks_back_only_so_far():
    first = [
        node("QuantizeLinear", ["x", "scale"], ["q"]),
        node("DequantizeLinear", ["q", "scale"], ["real"]),
        node("Add", ["real", "real"], ["t0"]),
    ]
    links = [node(("Transpose", "Relu")[n % 2], [f"t{n}"], [f"t{n + 1}"]) for n in range(1200)]
    last = node("QuantizeLinear", ["t1200", "scale"], ["y"])
    loaded = ulna.load(model([*first, *links, last], [1, 2], scale=np.float32(0.5)))
    assert loaded.run(np.float32([[1, 3]]))["y"].tolist() == [[4, 12]]


@in_a_child
def test_an_empty_constant_with_a_vast_axis_is_folded():
    text = """main (float x) => (float y) <int64[3] to = {0, 1, 8000000000}, float one = {1}> {
        empty = Expand(one, to)
        pooled = MaxPool <kernel_shape = [2]> (empty)
        total = ReduceSum <keepdims = 0> (pooled)
        y = Add(x, total)
    }"""
    assert load(text).run(np.float32(3))["y"] == 3
