"""Softmax and the normalizations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ulna.ir.conditions import require, require_equal
from ulna.ir.dims import Shape, product
from ulna.ir.nodes import Op, Value
from ulna.ops.elementwise import binary, cast, maximum, unary, where, widen
from ulna.ops.movement import Windows, broadcast_to, check_axis, move_axis, pad, replaced, reshape
from ulna.ops.reduction import Mean, Reduce, reduce


def _scaled(x: Value, beta: float) -> Value:
    return widen(x) if beta == 1 else widen(x) * beta


class Softmax(Op):
    axis: int
    beta: float = 1.0

    def decompose(self, x: Value) -> Value:
        scaled = _scaled(x, self.beta)
        exponentials = unary("exp", scaled - Reduce("max", (self.axis,))(scaled))
        return cast(exponentials * (1 / Reduce("add", (self.axis,))(exponentials)), x.dtype)


class LogSoftmax(Op):
    axis: int
    beta: float = 1.0

    def decompose(self, x: Value) -> Value:
        scaled, total = _scaled(x, self.beta), Reduce("add", (self.axis,))
        row_max = Reduce("max", (self.axis,))(scaled)
        # The maximum adds exactly 1 to the sum. That 1 is left to log1p, since otherwise the
        # logarithm of a probability near 1 would round to 0.
        lesser = total(where(scaled < row_max, unary("exp", scaled - row_max), 0))
        ties = total(cast(scaled >= row_max, row_max.dtype)) - 1
        others = lesser + ties * unary("exp", row_max - row_max)  # NaN if the peak is infinite.
        # No full-size value is read twice, so none has to be stored.
        return cast(-unary("log1p", others) - (row_max - scaled), x.dtype)


class LayerNorm(Op):
    """`(x - mean) / sqrt(variance + epsilon)` over `axes`, with no scale or offset.

    With other `axes`, it is also instance normalization and group normalization.
    """

    axes: tuple[int, ...]
    epsilon: float

    def decompose(self, x: Value) -> Value:
        wide = widen(x)
        mean: Callable[[Value], Value] = Mean(self.axes)
        if x.rank - 1 in self.axes[1:] and x.rank - 2 not in self.axes:
            # Group normalization. A group has few channels, too few to vectorize over, so each pass
            # over the image treats all the channels as one axis.
            wide = reshape(wide, (*x.shape[:-2], product(x.shape[-2:])))
            mean = partial(self._group_means, grouping=x.shape[-2:])
        centred = wide - mean(wide)
        normal = centred * (1 / unary("sqrt", mean(centred * centred) + self.epsilon))
        return reshape(cast(normal, x.dtype), x.shape)

    def _group_means(self, x: Value, grouping: Shape) -> Value:
        """For each channel, the mean of its group."""
        channels = Mean(tuple(axis for axis in self.axes if axis != x.rank))(x)
        grouped = reshape(channels, (*channels.shape[:-1], *grouping))
        return reshape(broadcast_to(Mean((x.rank,))(grouped), grouped.shape), channels.shape)


# The name that the first release's manual gave it.
Standardize = LayerNorm


class RmsNormalize(Op):
    """`x / sqrt(mean(x^2) + epsilon)` over `axes`."""

    axes: tuple[int, ...]
    epsilon: float

    def decompose(self, x: Value) -> Value:
        wide = widen(x)
        mean_square = Mean(self.axes)(wide * wide)
        return cast(wide * (1 / unary("sqrt", mean_square + self.epsilon)), x.dtype)


class L2Normalize(Op):
    """`x / sqrt(max(sum(x^2), epsilon))` over `axes`."""

    axes: tuple[int, ...]
    epsilon: float = 1e-12

    def decompose(self, x: Value) -> Value:
        wide = widen(x)
        total = Reduce("add", self.axes)(wide * wide)
        return cast(wide * (1 / unary("sqrt", maximum(total, self.epsilon))), x.dtype)


class BatchNormalize(Op):
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset`, with vectors along `axis`."""

    axis: int
    epsilon: float

    def decompose(
        self, x: Value, scale: Value, offset: Value, mean: Value, variance: Value
    ) -> Value:
        axis, wide = check_axis(self.axis, x.rank), widen(x)
        for vector in (scale, offset, mean, variance):
            require(vector.rank == 1, "the scale, offset, mean and variance must be vectors")
            require_equal(vector.shape[0], x.shape[axis], "it needs an entry for each channel")
        column = (x.shape[axis],) + (1,) * (x.rank - axis - 1)
        scale, offset, mean, variance = (
            reshape(cast(vector, wide.dtype), column) for vector in (scale, offset, mean, variance)
        )
        factor = scale / unary("sqrt", variance + self.epsilon)
        return cast(wide * factor + (offset - mean * factor), x.dtype)


class LocalResponseNormalize(Op):
    """`x / (bias + alpha * sum(x^2)) ^ beta`, where the sum is over a window on each of `axes`.

    The window extends `before` elements back and `after` elements forward. With the channel axis as
    `axes` this is LRN across channels, and with the spatial axes it is LRN within a channel.
    """

    axes: tuple[int, ...]
    before: int
    after: int
    bias: float
    alpha: float
    beta: float

    def decompose(self, x: Value) -> Value:
        require(min(self.before, self.after) >= 0, "the window's reach is negative")
        wide = widen(x)
        total = wide * wide
        for axis in self.axes:
            total = self._window_sums(total, check_axis(axis, x.rank))
        return cast(wide * self._inverse_power(total * self.alpha + self.bias), x.dtype)

    def _window_sums(self, x: Value, axis: int) -> Value:
        size = x.shape[axis]
        limit = size if isinstance(size, int) else max(self.before, self.after)
        before, after = min(self.before, limit), min(self.after, limit)
        padded = pad(x, [(before, after) if n == axis else (0, 0) for n in range(x.rank)])
        # With the taps on an outer axis, the sum adds whole vectors.
        windows = move_axis(Windows(axis, before + 1 + after)(padded), axis + 1, axis)
        return reduce("add", windows, [axis], keep=False)

    def _inverse_power(self, base: Value) -> Value:
        if self.beta not in (0.5, 0.75):
            return binary("pow", base, -self.beta)
        root = unary("sqrt", base)
        return 1 / (root if self.beta == 0.5 else root * unary("sqrt", root))


def moments(x: Value, axes: tuple[int, ...]) -> tuple[Value, Value]:
    """The mean and the variance."""
    mean = reduce("mean", x, axes)
    centred = x - mean
    return mean, reduce("mean", centred * centred, axes)


def inverse_deviation(variance: Value, epsilon: float) -> Value:
    return 1 / unary("sqrt", variance + epsilon)


def scaled(normal: Value, scale: Value, bias: Value | None) -> Value:
    """`normal * scale + bias`, in the dtype and shape of `normal`."""
    result = normal * cast(scale, normal.dtype)
    return broadcast_to(result if bias is None else result + cast(bias, normal.dtype), normal.shape)


def normalized_groups(x: Value, groups: int, epsilon: float) -> Value:
    """Group normalization of a channels-first `x`, with no scale or offset."""
    require(x.rank > 1 and groups > 0, "it needs channels, and a positive number of groups")
    require_equal(x.shape[1] % groups, 0, f"{groups} groups must divide the channels")
    grouped = reshape(x, replaced(x.shape, 1, groups, x.shape[1] // groups))
    return reshape(LayerNorm(tuple(range(2, grouped.rank)), epsilon)(grouped), x.shape)
