"""An axis that the file leaves open may have the size 0."""

import numpy as np
import pytest

from tests.support.tflite_checks import assert_alike, load, numbers, on_each_backend, weights
from tests.support.tflite_files import Operator, Subgraph, Tensor, options, run_litert, write

pytestmark = on_each_backend


def test_attention_over_an_empty_past(backend):
    past, new = Tensor([1, 1, 8], signature=[1, -1, 8]), Tensor([1, 1, 8])
    present, scores, shares, result = (Tensor() for _ in range(4))
    layers = [
        Operator("CONCATENATION", [past, new], [present], options("Concatenation", axis=1)),
        Operator("BATCH_MATMUL", [new, present], [scores], options("BatchMatMul", adj_y=True)),
        Operator("SOFTMAX", [scores], [shares], options("Softmax", beta=1)),
        Operator("BATCH_MATMUL", [shares, present], [result], options("BatchMatMul")),
    ]
    data = write(Subgraph(layers, outputs=[present, result]))
    model, cache = load(data, backend), np.zeros((1, 0, 8), np.float32)
    for step in range(3):
        token = numbers([1, 1, 8], seed=step)
        outputs = model.run(cache, token)
        assert_alike(outputs, run_litert(data, [cache, token], reference=True))
        cache, _ = outputs.values()


SAME = {"padding": "SAME", "stride_h": 2, "stride_w": 2}
PER_DETECTION = {
    "CONV_2D": ([weights(5, 3, 3, 2), weights(5)], options("Conv2D", **SAME)),
    "DEPTHWISE_CONV_2D": ([weights(1, 3, 3, 2), weights(2)], options("DepthwiseConv2D", **SAME)),
    "MAX_POOL_2D": ([], options("Pool2D", filter_height=2, filter_width=2, **SAME)),
    "FULLY_CONNECTED": ([weights(3, 32), weights(3)], options("FullyConnected")),
    "RESHAPE": ([[-1, 16]], None),
    "RESIZE_BILINEAR": ([[6, 6]], options("ResizeBilinear")),
    "SOFTMAX": ([], options("Softmax", beta=1)),
    "MEAN": ([[1, 2]], options("Reducer")),
    "SUM": ([[0]], options("Reducer")),
    "GATHER": ([[1, 0]], options("Gather", axis=3)),
    "PAD": ([[[1, 0], [0, 0], [0, 1], [0, 0]]], None),
    "STRIDED_SLICE": ([[0], [2], [1]], options("StridedSlice")),
}


@pytest.mark.parametrize("name", PER_DETECTION)
def test_a_layer_on_no_detections(name, backend):
    operands, table = PER_DETECTION[name]
    crops = Tensor([1, 4, 4, 2], signature=[-1, 4, 4, 2])
    data = write(Subgraph([Operator(name, [crops, *operands], [Tensor()], table)]))
    model = load(data, backend)
    for count in (0, 3, 0):
        x = numbers([count, 4, 4, 2])
        assert_alike(model.run(x), run_litert(data, [x], reference=True))
