"""Layers written out element by element, in float64, with channels last."""

import itertools
import math

import numpy as np


def channels_first(function):
    """`function` for an image, and any weights, whose channels come second."""

    def moved(*arrays, **options):
        last = (np.moveaxis(x, 1, -1) if x.ndim > 2 else x for x in arrays)
        return np.moveaxis(function(*last, **options), -1, 1)

    return moved


def conv(x, w, bias=0, *, strides, pads, dilations=None, groups=1):
    dilations = dilations or [1] * len(strides)
    x = np.pad(x.astype(np.float64), [(0, 0), *pads, (0, 0)])
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(w.shape[1:-1], dilations, strict=True)]
    size = [(n - span) // s + 1 for n, span, s in zip(x.shape[1:-1], spans, strides, strict=True)]
    result, depth = np.zeros((len(x), *size, len(w))), w.shape[-1]
    for place, output in itertools.product(np.ndindex(*size), range(len(w))):
        ranges = zip(place, strides, spans, dilations, strict=True)
        window = [slice(p * s, p * s + span, gap) for p, s, span, gap in ranges]
        first = output // (len(w) // groups) * depth
        terms = x[:, *window, first : first + depth] * w[output]
        result[:, *place, output] = terms.reshape(len(x), -1).sum(1)
    return result + bias


def conv_transpose(x, w, bias=0, *, strides, pads):
    (_, height, width, _), (sy, sx) = x.shape, strides
    result = np.zeros(
        (len(x), (height - 1) * sy + w.shape[1], (width - 1) * sx + w.shape[2], len(w))
    )
    for row, column, ky, kx in np.ndindex(height, width, *w.shape[1:3]):
        result[:, row * sy + ky, column * sx + kx] += x[:, row, column] @ w[:, ky, kx].T
    kept = [slice(a, size - b) for (a, b), size in zip(pads, result.shape[1:3], strict=True)]
    return result[:, *kept] + bias


def pool(x, *, function, window, strides, pads, counts_padding=False, rounds_up=False):
    rounded = math.ceil if rounds_up else math.floor
    axes = list(zip(x.shape[1:-1], window, strides, pads, strict=True))
    size = [rounded((n + sum(pad) - taps) / s) + 1 for n, taps, s, pad in axes]
    result = np.zeros((len(x), *size, x.shape[-1]))
    for place in np.ndindex(*size):
        box, area = [], 1
        for p, (n, taps, stride, (before, after)) in zip(place, axes, strict=True):
            start = p * stride - before
            box.append(slice(max(start, 0), start + taps))
            area *= min(start + taps, n + after) - start
        seen = x[:, *box].reshape(len(x), -1, x.shape[-1]).astype(np.float64)
        count = area if counts_padding else seen.shape[1]
        ways = {"max": seen.max(1), "average": seen.sum(1) / count}
        result[:, *place] = ways.get(function, np.sqrt((seen**2).sum(1) / count))
    return result


def resize(x, *, size, method, align_corners=False, half_pixel=False):
    for axis, new in enumerate(size, 1):
        old, rows = x.shape[axis], []
        for n in range(new):
            at = n * (old - 1) / (new - 1) if align_corners else (n + half_pixel / 2) * old / new
            if method == "nearest":
                rows.append(x.take(min(math.floor(at + align_corners / 2), old - 1), axis))
            else:
                at = min(max(at - half_pixel / 2, 0), old - 1)
                low, high = x.take(math.floor(at), axis), x.take(math.ceil(at), axis)
                rows.append(low + (high - low) * (at % 1))
        x = np.stack(rows, axis)
    return x


def local_response(x, *, radius, within, alpha, beta, bias):
    result = np.zeros(x.shape)
    for place in np.ndindex(x.shape):
        near = [slice(max(p - radius, 0), p + radius + 1) for p in place]
        box = (place[0], *near[1:3], place[3]) if within else (*place[:3], near[3])
        result[place] = x[place] / (bias + alpha * (x[box].astype(np.float64) ** 2).sum()) ** beta
    return result


def space_to_depth(x, *, block):
    offsets = np.ndindex(block, block)
    return np.concatenate([x[:, row::block, column::block] for row, column in offsets], -1)


def depth_to_space(x, *, block, channel_major=False):
    count, (batch, height, width, channels) = block * block, x.shape
    result = np.zeros((batch, height * block, width * block, channels // count))
    for n, (row, column) in enumerate(np.ndindex(block, block)):
        part = x[..., n::count] if channel_major else np.split(x, count, -1)[n]
        result[:, row::block, column::block] = part
    return result


def _phases(blocks):
    for offsets in np.ndindex(*blocks):
        yield (slice(None), *(slice(a, None, b) for a, b in zip(offsets, blocks, strict=True)))


def space_to_batch(x, *, blocks, pads):
    x = np.pad(x, [(0, 0), *pads, (0, 0)])
    return np.concatenate([x[phase] for phase in _phases(blocks)])


def batch_to_space(x, *, blocks, crops):
    parts = np.split(x, math.prod(blocks))
    result = np.zeros((len(parts[0]), *np.multiply(x.shape[1:-1], blocks), x.shape[-1]))
    for phase, part in zip(_phases(blocks), parts, strict=True):
        result[phase] = part
    return result[:, *(slice(a, n - b) for (a, b), n in zip(crops, result.shape[1:], strict=False))]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def standardized(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def lstm(x, hidden, cell, gates, *, projection=None, activation=np.tanh, clips=(np.inf, np.inf)):
    """`x` is `[batch, time, features]`; `projection` is a matrix and a bias."""

    def total(gate, features):
        value = features @ gate.weights.T + hidden @ gate.recurrence.T
        value = value if gate.peephole is None else value + cell * gate.peephole
        value = value if gate.norm is None else standardized(value, 1, 1e-8) * gate.norm
        return value + gate.bias

    outputs = []
    for features in x.swapaxes(0, 1):
        kept = sigmoid(total(gates[1], features))
        admitted = 1 - kept if gates[0] is None else sigmoid(total(gates[0], features))
        cell = kept * cell + admitted * activation(total(gates[2], features))
        cell = np.clip(cell, -clips[0], clips[0])
        shown = sigmoid(total(gates[3], features)) * activation(cell)
        if projection:
            shown = np.clip(shown @ projection[0].T + projection[1], -clips[1], clips[1])
        hidden = shown
        outputs.append(hidden)
    return np.stack(outputs, 1), hidden, cell


def scatter(x, indices, updates, combine):
    result = x.copy()
    for place, update in zip(map(tuple, indices), updates, strict=True):
        result[place] = combine(result[place], update)
    return result


def adjugate(x):
    return np.linalg.inv(x.astype(np.float64)) * np.linalg.det(x.astype(np.float64))[:, None, None]
