"""The float32 error bound, and awkward inputs and weights to hold the backends to it."""

import numpy as np

from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import FLOAT32, TensorType

TOLERANCE = 1e-4


def layer_graph(op, shape, weights, bias):
    operands = [constant(x, FLOAT32) for x in (weights, bias) if x is not None]
    return Graph.trace(lambda x: op(x, *operands), [TensorType(shape, FLOAT32)])


def worst_error(y, op, x, weights, bias=None):
    """The largest error of a product's result `y`, over the sum of its own terms' magnitudes.

    It asserts the rest of the rules: which results are not finite, and which are exact.
    """
    x, weights = x.astype(np.float64), weights.astype(np.float32).astype(np.float64)
    bias = np.float64(0) if bias is None else bias.astype(np.float32).astype(np.float64)
    with np.errstate(all="ignore"):
        wanted, terms = op.evaluate(x, weights) + bias, op.evaluate(np.abs(x), np.abs(weights))
        is_odd = ~np.isfinite(wanted)
        np.testing.assert_array_equal(y[is_odd], wanted[is_odd])
        np.testing.assert_array_equal(y[terms == 0], wanted[terms == 0])
        # Where the terms can overflow float32, the order of the sum decides the result.
        is_checked = (terms > 0) & (terms < 1e38)
        errors = (np.abs(y - wanted) / (terms + np.abs(bias)))[is_checked]
    return errors.max(initial=0)


def _signs(rng, shape):
    return rng.choice([-1, 1], shape)


def _patches(rng, shape, count):
    """A mask of some boxes that span all channels."""
    mask = np.zeros((*shape[:-1], 1), bool)
    for _ in range(count):
        starts = (rng.integers(n) for n in shape[:-1])
        mask[tuple(slice(start, start + rng.integers(1, 8)) for start in starts)] = True
    return mask


def _one_hot(rng, x):
    return np.eye(x.shape[-1])[rng.integers(x.shape[-1], size=x.shape[:-1])]


def _few(rng, x, count):
    return rng.random(x.shape) < count / x.size


def _outliers(rng, x):
    """Of every size up to where any guard would notice, so that some lie at its threshold."""
    sizes = 10 ** rng.uniform(1, 6, x.shape) * _signs(rng, x.shape)
    return np.where(_few(rng, x, x.size / x.shape[-1] / 25), sizes, x)


def _timestamps(rng, x):
    flags = (x > 0).astype(float)
    flags[..., rng.integers(x.shape[-1])] = 1.7e9
    return flags


# Each takes normal noise, channels last.
INPUTS = {
    "rectified": lambda rng, x: np.maximum(x, 0),
    "constant": lambda rng, x: np.full_like(x, 0.1),
    "outliers": _outliers,
    "sentinels": lambda rng, x: np.where(_patches(rng, x.shape, 4), rng.choice([-9999, 1e9]), x),
    "largest float": lambda rng, x: np.where(_few(rng, x, 6), -3.4028235e38, x / 1000),
    "bright patches": lambda rng, x: x * 10 ** (rng.uniform(1, 4) * _patches(rng, x.shape, 9)),
    "zero regions": lambda rng, x: np.where(_patches(rng, x.shape, 9), 0, x),
    "sparse": lambda rng, x: x * (rng.random(x.shape) < 10 ** rng.uniform(-2.5, -1)),
    "one-hot": _one_hot,
    "timestamps": _timestamps,
    "uneven channels": lambda rng, x: x * 10 ** rng.normal(0, 1.5, x.shape[-1]),
    "uneven pixels": lambda rng, x: x * 10 ** rng.normal(0, 1, (*x.shape[:-1], 1)),
    "heavy tails": lambda rng, x: x * np.exp(rng.normal(0, rng.uniform(1, 4), x.shape)),
    "tiny": lambda rng, x: _outliers(rng, x) * 10 ** rng.uniform(-28, -16),
    "not finite": lambda rng, x: np.where(
        _few(rng, x, 5), rng.choice([np.inf, -np.inf, np.nan], x.shape), x
    ),
}


def _weak_block(rng, w):
    weak = np.ones_like(w)
    weak[::2, ..., : w.shape[-1] // 3] = 10 ** rng.uniform(-3, -1)
    return w * weak


def _cancelling(rng, w):
    half = w.shape[-1] // 2
    w[..., half : 2 * half] = -w[..., :half]
    return w


def _by_output(rng, w):
    return (len(w),) + (1,) * (w.ndim - 1)


# Each takes normal noise, as `[output, ..., input]`.
WEIGHTS = {
    "normal": lambda rng, w: w,
    "positive": lambda rng, w: np.abs(w),
    "signs": lambda rng, w: np.sign(w) * 0.3,
    "heavy tails": lambda rng, w: rng.standard_t(2, w.shape),
    "some zeros": lambda rng, w: w * (rng.random(w.shape) > 0.02),
    "pruned": lambda rng, w: w * (np.abs(w) > rng.choice([0.1, 0.7])),
    "rounded": lambda rng, w: np.rint(w * 20) * 0.013,
    "uneven channels": lambda rng, w: (
        w * 10 ** rng.normal(0, 1.5, w.shape[-1]) * 10 ** rng.normal(0, 1.5, _by_output(rng, w))
    ),
    "dead channels": lambda rng, w: (
        w * (rng.random(w.shape[-1]) > 0.1) * rng.choice([0, 1e-9, 1, 1, 1, 1], _by_output(rng, w))
    ),
    "weak block": _weak_block,
    "cancelling": _cancelling,
}
