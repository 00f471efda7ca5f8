"""Models as ONNX Runtime's own optimizers rewrite them."""

import numpy as np
import onnx
import onnxruntime
import pytest

import ulna
from tests.support.backends import BACKENDS
from tests.support.resources import model_path
from ulna.tools.comparison.agreement import distance


def fused_operators(path):
    return {node.op_type for node in onnx.load(path).graph.node if node.domain}


def assert_agrees(path, feed):
    expected = onnxruntime.InferenceSession(path).run(None, feed)
    outputs = ulna.load(path, backends=BACKENDS[-1:]).run(feed)
    for actual, wanted in zip(outputs.values(), expected, strict=True):
        assert distance(actual, wanted) < 1e-4


@pytest.mark.parametrize("attention", ["Attention", "MultiHeadAttention"])
def test_minilm_after_the_transformer_optimizer(attention, tmp_path):
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.onnx_model_bert import BertOnnxModel

    options = FusionOptions("bert")
    options.use_multi_head_attention = attention == "MultiHeadAttention"
    model = BertOnnxModel(onnx.load(model_path("minilm_l6_fp32.onnx")), 12, 384)
    model.disable_shape_inference()  # It would need SymPy.
    options.enable_shape_inference = False
    model.optimize(options)
    model.save_model_to_file(path := str(tmp_path / "minilm.onnx"))
    assert {attention, "SkipLayerNormalization", "BiasGelu"} <= fused_operators(path)
    tokens = np.random.default_rng(0).integers(1000, 20000, (2, 9))
    mask = (np.arange(9) < [[9], [5]]).astype(np.int64)
    assert_agrees(path, {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 1 - mask})


def test_a_convolutional_net_after_the_graph_optimizer(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / "yolox.onnx")
    (image,) = onnxruntime.InferenceSession(model_path("yolox_nano.onnx"), options).get_inputs()
    assert fused_operators(path)
    assert_agrees(path, {image.name: np.random.default_rng(0).random(image.shape, np.float32)})
