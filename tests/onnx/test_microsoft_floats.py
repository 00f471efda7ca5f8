"""The float operators of the com.microsoft domain, beside ONNX Runtime."""

import itertools

import numpy as np
import pytest

from tests.support.onnx_operator import Operator, integers, normal, stored

TOKENS = normal(2, 5, 16)
COS, SIN = (stored(function(normal(12, 8))) for function in (np.cos, np.sin))


def microsoft(name, *inputs, **settings):
    return Operator(f"com.microsoft.{name}", 17, *inputs, **settings)


def weights(*shape):
    return stored(normal(*shape) / 3)


def fusions():
    yield microsoft("Gelu", TOKENS)
    yield microsoft("QuickGelu", TOKENS)
    yield microsoft("BiasGelu", TOKENS, weights(16))
    yield microsoft("FastGelu", TOKENS, weights(16))
    yield microsoft("FusedMatMul", TOKENS, normal(2, 7, 16), transB=1, alpha=0.5)
    turned = {"transA": 1, "transBatchA": 1, "transBatchB": 1}
    yield microsoft("FusedMatMul", normal(4, 2, 3, 5), normal(4, 2, 3, 6), **turned)
    gemm = normal(3, 4), weights(5, 4), weights(5)
    yield microsoft("FusedGemm", *gemm, transB=1, activation="LeakyRelu", activation_alpha=0.3)
    conv = normal(1, 3, 6, 7), weights(4, 3, 3, 3), weights(4)
    yield microsoft("FusedConv", *conv, normal(1, 4, 4, 5), activation="Relu")
    for name in ("Clip", "HardSigmoid"):
        yield microsoft("FusedConv", *conv, activation=name, activation_params=[0.2, 0.7])
    skip = TOKENS, normal(5, 16), weights(16), weights(16)
    yield microsoft("SkipLayerNormalization", *skip, weights(16), outputs=[0, 3])
    yield microsoft("SkipSimplifiedLayerNormalization", *skip, epsilon=0.1)
    ids = [integers(0, count, 2, 5, dtype=np.int32) for count in (20, 2, 9)]
    tables = weights(20, 16), weights(9, 16), weights(2, 16), weights(16), weights(16)
    mask = np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
    yield microsoft("EmbedLayerNormalization", *ids[:2], *tables, mask, outputs=3)
    yield microsoft("EmbedLayerNormalization", *ids[:2], *tables, None, ids[2], outputs=2)


def attention():
    projection = TOKENS, weights(16, 48), weights(48)
    paddings = [None, np.int32([3, 5]), np.int32([4, 5, 1, 0])]
    paddings += [integers(0, 2, 2, *shape, dtype=np.int32) for shape in ([5], [5, 5])]
    for padding in paddings:
        yield microsoft("Attention", *projection, padding, num_heads=4)
    past, bias = normal(2, 2, 4, 3, 4), normal(1, 4, 5, 8)
    yield microsoft("Attention", *projection, None, past, outputs=2, num_heads=4, unidirectional=1)
    uneven = {"num_heads": 2, "qkv_hidden_sizes": [12, 12, 24], "scale": 0.3}
    yield microsoft("Attention", *projection, None, None, normal(2, 2, 5, 5), **uneven)
    own = TOKENS, normal(2, 5, 16), normal(2, 5, 16), weights(48)
    mask = integers(0, 2, 2, 8, dtype=np.int32)
    yield microsoft("MultiHeadAttention", *own, mask, bias, *past, outputs=3, num_heads=4)
    yield microsoft("MultiHeadAttention", *own, num_heads=4, unidirectional=1)
    yield microsoft("MultiHeadAttention", TOKENS, *past, num_heads=4)
    crossed = TOKENS, normal(2, 7, 16), normal(2, 7, 8), weights(40), np.int32([7, 2])
    yield microsoft("MultiHeadAttention", *crossed, num_heads=2)
    for interleaved, positions in itertools.product((0, 1), (integers(0, 12, 2, 5), np.int64([3]))):
        x = normal(2, 5, 32) if interleaved else normal(2, 3, 5, 16)
        yield microsoft("RotaryEmbedding", x, positions, COS, SIN, interleaved=interleaved)
    partial = {"num_heads": 2, "rotary_embedding_dim": 16}
    yield microsoft("RotaryEmbedding", normal(2, 5, 48), np.int64([0]), COS, SIN, **partial)


def grouped_queries():
    """A prompt, a later prompt and a single token, each with its cache."""
    variants = ({}, {"do_rotary": 1, "softcap": 2.0}, {"local_window_size": 3})
    for (batch, past, new), how in itertools.product([(2, 0, 5), (1, 4, 3), (2, 6, 1)], variants):
        tensors = [normal(batch, new, 16 * heads) for heads in (4, 2, 2)]
        if "do_rotary" in how:
            tensors = [np.concatenate(tensors, 2), None, None]
        yield microsoft(
            "GroupQueryAttention",
            *(*tensors, *normal(2, batch, 2, past, 16)),
            *(np.full(batch, past + new - 1, np.int32), np.array(past + new, np.int32)),
            *((COS, SIN) if "do_rotary" in how else ()),
            outputs=3,
            num_heads=4,
            kv_num_heads=2,
            **how,
        )


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("operator", [*fusions(), *attention(), *grouped_queries()], ids=str)
def test_agrees_with_onnx_runtime(operator, symbolic):
    operator.check(symbolic)
