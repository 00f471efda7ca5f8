"""The float operators of the com.microsoft domain, beside ONNX Runtime."""

import itertools

import numpy as np
import pytest

from tests.support.onnx_cases import assert_matches
from tests.support.onnx_operator import Operator, integers, normal, session, stored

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
    for name in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
        yield microsoft(name, *skip, outputs=4, epsilon=0.2)
    yield Operator("SimplifiedLayerNormalization", 17, TOKENS, weights(16), outputs=2)
    for name in ("ScaledTanh", "ParametricSoftplus", "Celu"):
        how = {"activation": name, "activation_alpha": 0.5, "activation_beta": 2.0}
        yield microsoft("FusedGemm", *gemm, transB=1, **how)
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
    for queries in (1, 3):
        longer = normal(2, queries, 16), *normal(2, 2, 6, 16)
        yield microsoft("MultiHeadAttention", *longer, num_heads=4, unidirectional=1)
    for new, beams in ((1, None), (2, None), (1, integers(0, 2, 1, 2, 7, dtype=np.int32))):
        shared = *normal(3, 2, new, 16), None, None, None, *normal(2, 2, 4, 7, 4), np.int32([3])
        yield microsoft("MultiHeadAttention", *shared, beams, outputs=3, num_heads=4)
    yield microsoft("MultiHeadAttention", TOKENS, *past, *[None] * 5, np.int32([2]), num_heads=4)
    yield microsoft(
        "Attention", *projection, None, past, None, np.int32([1]), outputs=2, num_heads=4
    )
    yield microsoft("MultiHeadAttention", TOKENS, *past, num_heads=4)
    crossed = TOKENS, normal(2, 7, 16), normal(2, 7, 8), weights(40), np.int32([7, 2])
    yield microsoft("MultiHeadAttention", *crossed, num_heads=2)
    for interleaved, positions in itertools.product((0, 1), (integers(0, 12, 2, 5), np.int64([3]))):
        x = normal(2, 5, 32) if interleaved else normal(2, 3, 5, 16)
        yield microsoft("RotaryEmbedding", x, positions, COS, SIN, interleaved=interleaved)
    partial = {"num_heads": 2, "rotary_embedding_dim": 16}
    yield microsoft("RotaryEmbedding", normal(2, 5, 48), np.int64([0]), COS, SIN, **partial)
    narrow = {"num_heads": 2, "rotary_embedding_dim": 8, "scale": 0.5}
    yield microsoft("RotaryEmbedding", normal(2, 5, 32), np.int64([3]), COS, SIN, **narrow)


def recurrences():
    positions = integers(0, 12, 3, 2, 5)
    for layout, scale in ((0, 1.0), (1, 0.5)):
        how = {"mrope_section": [4, 2, 2], "mrope_layout": layout, "scale": scale}
        yield microsoft("MRotaryEmbedding", normal(2, 3, 5, 16), positions, COS, SIN, **how)
    yield microsoft("GatedAdd", TOKENS, normal(2, 5, 16), normal(2, 5, 1))
    yield microsoft("ScaledSiLU", TOKENS, alpha=0.5)
    for name in ("silu", "sigmoid"):
        yield microsoft("GatedRMSNorm", TOKENS, weights(8), normal(2, 5, 16), activation=name)
    gates = normal(2, 5, 4), weights(4), weights(4), normal(2, 5, 4)
    yield microsoft("LinearAttentionGate", *gates, outputs=2)
    tokens = TOKENS / 4, normal(2, 5, 16) / 4, normal(2, 5, 24), normal(2, 4, 8, 6)
    rates = -np.abs(normal(2, 5, 4)), np.abs(normal(2, 5, 4))
    yield microsoft("LinearAttention", *tokens, *rates, outputs=2, q_num_heads=2, kv_num_heads=4)
    taps = weights(6, 1, 3), weights(6)
    yield microsoft("CausalConvWithState", normal(2, 6, 5), *taps, outputs=2, activation="silu")
    operands = normal(2, 5, 2, 3), *taps, normal(2, 4, 2, 3)
    yield microsoft("CausalConvWithState", *operands, outputs=2, channels_last=1, dilation=2)


def experts():
    scores, gated = normal(10, 4), {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2}
    gated |= {"activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 1.5}
    first, second = (weights(4, 24, 16), weights(4, 24)), (weights(4, 16, 12), weights(4, 16))
    yield microsoft("MoE", TOKENS, scores, *first, *second, normalize_routing_weights=1, **gated)
    for name in ("relu", "gelu", "silu"):
        yield microsoft(
            "MoE", TOKENS, scores, *first, weights(4, 16, 24), activation_type=name, k=2
        )

    def codes(*shape):
        return stored(integers(0, 256, 4, *shape, dtype=np.uint8))

    def projection(outputs, bits, *blocks):
        scales = stored(normal(4, outputs, *blocks) / 2 ** (bits + 2))
        return codes(outputs, 8 * bits), scales, weights(4, outputs)

    x = normal(2, 5, 64)
    for bits, blocks in ((4, []), (8, []), (4, [2])):
        both = *projection(128, bits, *blocks), *projection(64, bits, *blocks)
        how = {"expert_weight_bits": bits, "block_size": 32 * len(blocks)} | gated
        yield microsoft("QMoE", x, scores, *both, **how)
    rest = *[None] * 3, codes(128, 1), codes(64, 1), None, np.abs(normal(10, 4))
    both = *projection(128, 4, 2), *projection(64, 4, 2)
    yield microsoft(
        "QMoE", x, scores, *both, *rest, block_size=32, normalize_routing_weights=1, **gated
    )


def legacy_operators():
    image = normal(2, 3, 6, 7)
    for name in ("Affine", "ScaledTanh", "ParametricSoftplus"):
        yield Operator(name, 9, image, alpha=0.5, beta=1.5)
    yield Operator("MeanVarianceNormalization", 8, image, across_channels=1)
    yield Operator("MeanVarianceNormalization", 8, image, normalize_variance=0)
    yield Operator("Scale", 9, image, scale=3.0)
    yield Operator("ImageScaler", 9, image, scale=3.0, bias=[1.0, 2.0, 4.0])
    yield Operator("Crop", 9, image, border=[1, 2, 0, 1])
    yield Operator("Crop", 9, image, border=[1, 2, 0, 0], scale=[3, 2])
    yield Operator("DynamicSlice", 9, image, stored([1]), stored([-1]), stored([3]))
    yield microsoft("GatherND", image, integers(0, 2, 4, 2))
    yield microsoft("Trilu", image, stored(1), upper=0)
    yield microsoft("Pad", normal(3, 4), stored([[1, 0, 2, 1]]), mode="edge")
    yield microsoft("Range", np.array(2), np.array(7))
    yield microsoft("ExpandDims", image, stored(np.int32(-2)))
    yield microsoft("Unique", np.float32([2, 1, 1, 3, 2]), outputs=3)
    yield microsoft("NhwcMaxPool", integers(0, 99, 1, 5, 6, 3, dtype=np.uint8), kernel_shape=[2, 3])
    yield microsoft("UnfoldTensor", image, dim=2, size=3, step=2)
    yield microsoft("CDist", normal(4, 3), normal(5, 3), metric="euclidean")
    yield microsoft("Inverse", normal(2, 5, 5))
    boxes = np.float32([[0.1, 0.2, 0.8, 0.9], [0.9, -0.3, 0.2, 1.2]]), np.int32([1, 0])
    for mode, size in (("bilinear", [4, 5]), ("nearest", [1, 6])):
        how = {"mode": mode, "extrapolation_value": 9.0}
        yield microsoft("CropAndResize", image, *boxes, stored(size, np.int32), **how)


def grouped_query(batch, past, new, *rest, held=None, cache=None, outputs=3, **how):
    """`rest` are the inputs from the cosines on. The cache is `held` long, or as the past."""
    tensors = [normal(batch, new, 16 * heads) for heads in (4, 2, 2)]
    caches = normal(2, batch, 2, held or past, 16) if cache is None else cache
    lengths = np.full(batch, past + new - 1, np.int32), np.array(past + new, np.int32)
    operands = *tensors, *caches, *lengths, *rest
    return microsoft(
        "GroupQueryAttention", *operands, outputs=outputs, num_heads=4, kv_num_heads=2, **how
    )


def cache_options():
    yield grouped_query(1, 4, 3, *[None] * 4, weights(4), local_window_size=3)
    yield grouped_query(2, 0, 5, smooth_softmax=1)
    for stage in (1, 2):
        yield grouped_query(1, 4, 3, *[None] * 3, normal(1, 4, 3, 7), outputs=4, qk_output=stage)
    sliding = {"sliding_window_cache": 1, "local_window_size": 3, "do_rotary": 1}
    # Each leaves the cache full, since rows that hold no token are unspecified.
    for past, new, held in ((0, 7, 3), (8, 1, 3), (4, 1, 5), (7, 1, 5), (4, 4, 5)):
        bias = normal(1, 4, new, past + new)
        yield grouped_query(1, past, new, COS, SIN, None, bias, held=held, **sliding)
    for bits, form in ((8, "PER_TENSOR"), (8, "PER_CHANNEL"), (4, "PER_CHANNEL")):
        cache = integers(0, 256, 2, 1, 2, 4, 2 * bits).astype(np.int8 if bits == 8 else np.uint8)
        shape = (1,) if form == "PER_TENSOR" else (1, 2, 1, 16)
        scales = (1 + np.abs(normal(2, *shape))) / 2 ** (bits - 1)
        how = {"k_quant_type": form, "v_quant_type": form, "kv_cache_bit_width": bits}
        yield grouped_query(1, 4, 3, *[None] * 5, *map(stored, scales), cache=cache, **how)
    shared = grouped_query(1, 6, 1, COS, SIN, held=7, do_rotary=1)
    empty = np.zeros((1, 0, 32), np.float32)
    operands = shared.inputs[0], empty, empty, *shared.inputs[3:]
    yield microsoft(shared.name, *operands, outputs=3, **shared.attributes)


def grouped_queries():
    """A prompt, a later prompt and a single token, each with its cache."""
    for past in (0, 2):
        yield grouped_query(1, past, 5, COS, SIN, np.int64([[0, 1, 2, 0, 1]]), do_rotary=1)
    yield grouped_query(2, 0, 3, COS, SIN, np.int64([[4, 1, 2], [0, 1, 2]]), do_rotary=1)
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


FAMILIES = (
    fusions,
    attention,
    grouped_queries,
    cache_options,
    recurrences,
    experts,
    legacy_operators,
)


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("operator", [*fusions(), *attention(), *grouped_queries()], ids=str)
def test_agrees_with_onnx_runtime(operator, symbolic):
    operator.check(symbolic)


@pytest.mark.parametrize(
    "operator", [*cache_options(), *recurrences(), *experts(), *legacy_operators()], ids=str
)
def test_a_rarer_operator_agrees_with_onnx_runtime(operator):
    operator.check(symbolic=False)


def test_a_chunk_of_queries_may_be_padded():
    operator = grouped_query(2, 4, 3, COS, SIN, *[None] * 7, np.int32([3, 1]), held=8, do_rotary=1)
    operator.feed["x5"][:] = 6, 2
    (ours, *caches), (theirs, *expected) = operator.run(), operator.expected()
    for example, (count, end) in enumerate([(3, 7), (1, 3)]):
        assert_matches(ours[example, :count], theirs[example, :count], 1e-4, 1e-5)
        for cache, wanted in zip(caches, expected, strict=True):
            assert_matches(cache[example, :, :end], wanted[example, :, :end], 1e-4, 1e-5)


def test_what_a_cache_holds_beyond_its_tokens_is_not_read():
    operator = grouped_query(2, 4, 1, held=8)
    operator.feed["x5"][:] = 4, 1
    for name in ("x3", "x4"):
        operator.feed[name][0, :, 4:] = operator.feed[name][1, :, 1:] = np.nan
    operator.check(symbolic=False)


def test_attention_may_share_its_past_buffer():
    """ONNX Runtime does this only on a GPU, so it is compared with a past of the exact length."""
    operands, buffer = (TOKENS, weights(16, 48), weights(48), None), normal(2, 2, 4, 9, 4)
    how = {"outputs": 2, "num_heads": 4, "unidirectional": 1}
    expected, grown = microsoft("Attention", *operands, buffer[..., :3, :].copy(), **how).expected()
    shared = *operands, buffer, None, np.int32([3])
    actual, present = microsoft("Attention", *shared, past_present_share_buffer=1, **how).run()
    assert_matches(actual, expected, 1e-4, 1e-5)
    assert_matches(present, np.concatenate([grown, buffer[..., 8:, :]], 3), 1e-4, 1e-5)


def test_a_swiglu_limit_may_come_after_the_activation():
    first, second = np.float32([[[2], [1]]]), np.float32([[[1]]])
    operands = np.float32([[1]]), np.float32([[0]]), stored(first), None, stored(second)
    how = {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 1.5}
    for after, expected in ((0, 1.5 / (1 + np.exp(-1.5))), (1, 1.5)):
        (y,) = microsoft("MoE", *operands, swiglu_limit_after_activation=after, **how).run()
        assert y.item() == pytest.approx(expected)


def test_a_quantized_average_counts_the_overhang_of_ceil_mode():
    codes, encoding = np.full((1, 1, 4, 4), 90, np.uint8), (stored(0.1, "f"), stored(0, np.uint8))
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
    operator = microsoft("QLinearAveragePool", codes, *encoding, *encoding, **window)
    assert operator.run()[0].tolist() == operator.expected()[0].tolist() == [[[[90, 60], [60, 40]]]]


def test_multi_head_attention_gives_its_scores():
    operands = TOKENS, *normal(2, 2, 7, 16), None, None, normal(1, 4, 5, 7)
    operator = microsoft("MultiHeadAttention", *operands, outputs=4, num_heads=4)
    actual = operator.run()
    # ONNX Runtime cannot work out the type of this output.
    expected = session(operator.model(results=actual)).run(None, operator.feed)
    assert_matches(actual[3], expected[3], 1e-4, 1e-5)
