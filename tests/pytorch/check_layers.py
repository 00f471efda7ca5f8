"""Layers for which `torch.compile` meets operators outside Core ATen, or in a special form."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from tests.pytorch.architectures import recorded_models
from tests.pytorch.settings import COMPILED, QUICK, inference  # noqa: F401


def assert_runs_in_ulna(function, calls, operator, options=QUICK):
    fast = torch.compile(function, backend="ulna", options=options, dynamic=True, fullgraph=True)
    compilations = set()
    with recorded_models() as models:
        for inputs in calls:
            assert_close(fast(*inputs), function(*inputs), atol=2e-5, rtol=2e-5, equal_nan=True)
            compilations.add(models[0].compilations)
    (model,) = models
    assert len(compilations) == 1
    assert any(layer.operator.startswith(operator) for layer in model.layers)


def randomized(module):
    for weight in module.parameters():
        weight.add_(torch.randn_like(weight) * 0.2)
    return module.eval()


def masks(kind, batch, length):
    """A mask on attention, and one on padding. The last sequence is all padding."""
    padding = torch.arange(length) >= torch.arange(batch - 1, -1, -1)[:, None] * 2
    causal = torch.full((length, length), -math.inf).triu(1)
    return {
        "none": (None, None),
        "padding": (None, padding),
        "causal": (causal, None),
        "both": (causal.isinf(), padding),
        "per head": (torch.rand(batch * 4, length, length) < 0.2, None),
        "finite": (causal.clamp(-1), None),
    }[kind]


@pytest.mark.parametrize("mask", ["none", "padding", "causal", "both", "per head", "finite"])
@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_an_encoder_layer_runs_whole(activation, norm_first, mask):
    settings = {"activation": activation, "norm_first": norm_first, "batch_first": True}
    layer = randomized(nn.TransformerEncoderLayer(16, 4, 24, **settings))
    calls = [(torch.randn(n, t, 16), *masks(mask, n, t)) for n, t in ((3, 7), (5, 11))]
    options = COMPILED if mask == "both" else QUICK
    assert_runs_in_ulna(layer, calls, "_transformer_encoder_layer_fwd", options)


@pytest.mark.parametrize("mask", ["none", "padding", "both"])
@pytest.mark.parametrize("averages", [False, True])
def test_multi_head_attention_gives_its_weights(averages, mask):
    layer = randomized(nn.MultiheadAttention(16, 4, batch_first=True))

    def attend(x, attention, padding):
        return layer(x, x, x, padding, attn_mask=attention, average_attn_weights=averages)

    calls = [(torch.randn(n, t, 16), *masks(mask, n, t)) for n, t in ((3, 7), (5, 11))]
    assert_runs_in_ulna(attend, calls, "_softmax")


def test_a_bilinear_layer_runs_whole():
    calls = [(torch.randn(n, 8), torch.randn(n, 5)) for n in (3, 7)]
    assert_runs_in_ulna(nn.Bilinear(8, 5, 2), calls, "_trilinear")


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("target", [{"size": (9, 14)}, {"scale_factor": (0.4, 1.05)}])
def test_an_antialiased_resize_serves_every_size(target, mode):
    def resize(x):
        return functional.interpolate(x, mode=mode, antialias=True, **target)

    calls = [(torch.randn(2, 3, *size),) for size in ((31, 47), (9, 15), (5, 14), (100, 6))]
    assert_runs_in_ulna(resize, calls, f"_upsample_{mode}2d_aa", COMPILED)


@pytest.mark.parametrize("reduction", ["sum", "mean", "amax"])
@pytest.mark.parametrize("width", [4, 3], ids=["whole rows", "parts of rows"])
def test_a_scatter_whose_index_repeats_along_rows(width, reduction):
    def aggregate(nodes, messages, targets):
        index = targets[:, None, None].expand(2, -1, 6, width)
        return nodes.scatter_reduce(-3, index, messages, reduction, include_self=False)

    calls = [
        (torch.randn(2, n, 6, 4), torch.randn(2, edges, 6, 4), torch.randint(n, (edges,)))
        for n, edges in ((5, 17), (9, 30))
    ]
    assert_runs_in_ulna(aggregate, calls, "scatter_reduce", COMPILED)
