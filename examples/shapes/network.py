"""A small convolutional net and its training, in NumPy.

Each convolution is 3x3 without padding, and is followed by a ReLU. The mean over the last one's
pixels goes to a dense layer.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

CHANNELS, STRIDES = (3, 16, 32, 32, 48), (2, 2, 1, 1)
BATCH, RATE = 64, 0.004


@dataclass
class Layer:
    weights: np.ndarray
    bias: np.ndarray


def new_layers(classes: int, random: np.random.Generator) -> list[Layer]:
    shapes = [(CHANNELS[n + 1], 3, 3, CHANNELS[n]) for n in range(len(STRIDES))]
    layers = []
    for shape in [*shapes, (classes, CHANNELS[-1])]:
        weights = random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        layers.append(Layer(weights.astype(np.float32), np.zeros(shape[0], np.float32)))
    return layers


def patches(x: np.ndarray, stride: int) -> np.ndarray:
    """`[batch, row, column, 3, 3, channel]`."""
    return np.moveaxis(sliding_window_view(x, (3, 3), (1, 2))[:, ::stride, ::stride], 3, -1)


def forward(layers: list[Layer], images: np.ndarray) -> list[np.ndarray]:
    """Every tensor: the input, each convolution's result, their mean, and the logits."""
    tensors = [images.astype(np.float32) / 128 - 1]
    for layer, stride in zip(layers[:-1], STRIDES, strict=True):
        sums = np.tensordot(patches(tensors[-1], stride), layer.weights, ([3, 4, 5], [1, 2, 3]))
        tensors.append(np.maximum(sums + layer.bias, 0))
    mean = tensors[-1].mean((1, 2))
    return [*tensors, mean, mean @ layers[-1].weights.T + layers[-1].bias]


def gradients(layers: list[Layer], images: np.ndarray, classes: np.ndarray) -> list[np.ndarray]:
    """Of the cross-entropy, for each layer's weights and bias in turn."""
    *maps, mean, logits = forward(layers, images)
    slope = np.exp(logits - logits.max(1, keepdims=True))
    slope /= slope.sum(1, keepdims=True)
    slope[np.arange(len(classes)), classes] -= 1
    found = [slope.T @ mean, slope.sum(0)]
    slope = (slope @ layers[-1].weights)[:, None, None] / maps[-1][0, ..., 0].size
    for n, stride in reversed(list(enumerate(STRIDES))):
        slope = slope * (maps[n + 1] > 0)
        of_weights = np.tensordot(slope, patches(maps[n], stride), ([0, 1, 2], [0, 1, 2]))
        found = [of_weights, slope.sum((0, 1, 2)), *found]
        taps, span = np.tensordot(slope, layers[n].weights, 1), slope.shape[1] * stride
        slope = np.zeros_like(maps[n])
        for y, x in np.ndindex(3, 3):
            slope[:, y : y + span : stride, x : x + span : stride] += taps[:, :, :, y, x]
    return found


def train(
    layers: list[Layer],
    images: np.ndarray,
    classes: np.ndarray,
    steps: int,
    random: np.random.Generator,
) -> None:
    """Adam, with a rate that falls to zero."""
    parameters = [array for layer in layers for array in (layer.weights, layer.bias)]
    moments = [(np.zeros_like(array), np.zeros_like(array)) for array in parameters]
    for step in range(1, steps + 1):
        batch = random.integers(len(images), size=BATCH)
        rate = RATE * (1 - step / steps) * np.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        slopes = gradients(layers, images[batch], classes[batch])
        for array, slope, (mean, square) in zip(parameters, slopes, moments, strict=True):
            mean += 0.1 * (slope - mean)
            square += 0.01 * (slope * slope - square)
            array -= rate * mean / (np.sqrt(square) + 1e-8)
