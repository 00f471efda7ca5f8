"""Transposed convolution, decomposed into stride-1 convolutions whose outputs are interleaved."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, ceil_div, product
from ulna.ir.nodes import Value, constant
from ulna.ops.contraction import Conv, ConvBase
from ulna.ops.elementwise import where
from ulna.ops.movement import (
    Pads,
    broadcast_to,
    channels_first,
    concat,
    expand_dims,
    move_axis,
    narrow,
    pad,
    padded_to,
    replaced,
    reshape,
    transpose,
)

_LEAST_OUTPUTS = 16


class ConvTranspose(ConvBase):
    """Input `i` times kernel tap `k` is added to output `i * stride + k * dilation - pad`.

    `pad` is the leading entry of `pads`. The operands are laid out like those of `Conv`. `pads` are
    cropped from the result, and a negative entry extends it.
    """

    def decompose(self, x: Value, w: Value, *bias: Value) -> Value:
        """The sub-pixel decomposition.

        An output's phase is its position modulo the stride. A convolution computes each phase as
        separate output channels, which are then interleaved.
        """
        has_gaps = self._phase_counts(x, w) != self.strides
        y, crops = self._sub_pixels(x, w, () if has_gaps else bias)
        coarse, phases = y.shape[1:-2:2], y.shape[2:-2:2]
        fine = [size * stride for size, stride in zip(coarse, self.strides, strict=True)]
        gaps = [((0, 0), (0, s - n)) for s, n in zip(self.strides, phases, strict=True)]
        y = pad(y, [(0, 0), *itertools.chain(*gaps), (0, 0), (0, 0)])
        y = reshape(y, (x.shape[0], *fine, w.shape[0]))
        for axis, (start, size) in enumerate(crops, 1):
            y = narrow(y, axis, start, size)
        return y + bias[0] if has_gaps and bias else y

    def only_spreads(self, x: Value, w: Value) -> bool:
        """Whether the result is that of a convolution, with gaps between all its pixels."""
        return max(self._phase_counts(x, w)) == 1 < max(self.strides)

    def spread_channels_first(self, x: Value, w: Value, *bias: Value) -> Value:
        """The channels-first result of one that `only_spreads`, transposed before it has gaps."""
        y, crops = self._sub_pixels(x, w, ())
        batch, outputs, coarse = x.shape[0], w.shape[0], y.shape[1:-2:2]
        y = channels_first(reshape(y, (batch, *coarse, outputs)))
        is_first = np.zeros([n for stride in self.strides for n in (1, stride)], bool)
        is_first.flat[0] = True
        y = reshape(y, (batch, outputs, *(n for size in coarse for n in (size, 1))))
        y = where(constant(is_first), y, 0)
        fine = [size * stride for size, stride in zip(coarse, self.strides, strict=True)]
        y = reshape(y, (batch, outputs, *fine))
        for axis, (start, size) in enumerate(crops, 2):
            y = narrow(y, axis, start, size)
        return y + reshape(bias[0], (outputs, *(1,) * len(fine))) if bias else y

    def _phase_counts(self, x: Value, w: Value) -> tuple[int, ...]:
        """No tap reaches the later phases of a stride that is longer than the kernel."""
        self.check_geometry(x.type, w.type)
        require(0 not in w.shape[1:-1], "the kernel is empty")
        spans = ((n - 1) * d + 1 for n, d in zip(w.shape[1:-1], self.dilations, strict=True))
        pairs = zip(spans, self.strides, strict=True)
        return tuple(min(span, s) if isinstance(span, int) else s for span, s in pairs)

    def _sub_pixels(
        self, x: Value, w: Value, bias: Sequence[Value]
    ) -> tuple[Value, list[tuple[Dim, Dim]]]:
        """The phases that have taps, and the start and size of the result on each spatial axis.

        They are `[batch, size, phase, size, phase, ..., group, outputs]`.
        """
        rank, outputs, phases = x.rank - 2, w.shape[0], self._phase_counts(x, w)
        pads, crops, spans = [], [], []
        for axis, stride, dilation, (before, after) in zip(
            range(1, rank + 1), self.strides, self.dilations, self.pads, strict=True
        ):
            span = (w.shape[axis] - 1) * dilation + 1
            taps, size = (
                ceil_div(span, stride),
                (x.shape[axis] - 1) * stride + span - before - after,
            )
            if stride > 1:
                w = self._dilated(w, axis, dilation, taps * phases[axis - 1])
            spans.append(span)
            first, end = before // stride, ceil_div(before + size, stride)
            left, right = taps - 1 - first, end - x.shape[axis]
            pads.append((dims.maximum(left, 0), dims.maximum(right, 0)))
            crops.append((before % stride + dims.maximum(-left, 0) * stride, size))
        split = [(n // s, s) for n, s in zip(w.shape[1:-1], phases, strict=True)]
        per_group = outputs // self.groups
        w = reshape(w, (self.groups, per_group, *itertools.chain(*split), w.shape[-1]))
        tap_axes, phase_axes = range(2, 2 * rank + 2, 2), range(3, 2 * rank + 2, 2)
        w = transpose(w, (0, *phase_axes, 1, *tap_axes, -1))[
            ..., *[slice(None, None, -1)] * rank, :
        ]
        y = self._phases(x, w, bias, tuple(pads), spans)
        interleaved = itertools.chain(*((1 + n, rank + 2 + n) for n in range(rank)))
        return transpose(y, (0, *interleaved, rank + 1, -1)), crops

    def _phases(
        self, x: Value, w: Value, bias: Sequence[Value], pads: Pads, spans: Sequence[Dim]
    ) -> Value:
        """Convolve `x` with the weights of all the phases.

        `w` is `[*columns, *taps, inputs]`, where `columns` is `[group, *phases, outputs]`. The
        result is `[batch, *sizes, *columns]`.

        If a kernel's span is not a multiple of the stride, the first tap of the later phases is
        zero. Those phases then get a separate, smaller convolution, provided that there are enough
        output channels for it to be efficient.
        """
        rank, columns = len(pads), w.shape[: len(pads) + 2]
        if not spans:
            for vector in bias:
                grouped = reshape(vector, (self.groups, *(1,) * rank, columns[-1]))
                bias = (reshape(broadcast_to(grouped, columns), [-1]),)
            rest = (self.groups, self.input_zero, self.weight_zero, self.direct)
            # On an axis with a stride, the dilation has been written out as zeros in `w`.
            steps = zip(self.strides, self.dilations, strict=True)
            op = Conv((1,) * rank, pads, tuple(d if s == 1 else 1 for s, d in steps), *rest)
            y = op(x, reshape(w, (product(columns), *w.shape[rank + 2 :])), *bias)
            return reshape(y, (*y.shape[:-1], *columns))
        axis, (span, *others) = rank - len(spans), spans
        stride, (left, right) = self.strides[axis], pads[axis]
        is_known = dims.is_static((span, left, columns[-1]))
        if not (
            is_known and left and span > stride and span % stride and columns[-1] >= _LEAST_OUTPUTS
        ):
            return self._phases(x, w, bias, pads, others)
        whole, taps = span % stride, rank + 2 + axis
        later = narrow(narrow(w, axis + 1, whole, stride - whole), taps, 1, w.shape[taps] - 1)
        parts = (
            self._phases(x, narrow(w, axis + 1, 0, whole), bias, pads, others),
            self._phases(x, later, bias, replaced(pads, axis, (left - 1, right)), others),
        )
        return concat(parts, rank + 2 + axis)

    def _dilated(self, w: Value, axis: int, dilation: int, length: Dim) -> Value:
        """Insert zeros between the taps on `axis`, and pad it with zeros to `length`."""
        if dilation > 1:
            size = w.shape[axis] * dilation
            spaced = padded_to(expand_dims(w, axis + 1), axis + 1, dilation, self.weight_zero)
            w = reshape(spaced, (*w.shape[:axis], size, *w.shape[axis + 1 :]))
            w = narrow(w, axis, 0, size - dilation + 1)
        return padded_to(w, axis, length, self.weight_zero)


def from_inputs_first(w: Value, groups: int) -> Value:
    """The weights, from ONNX's and PyTorch's `[inputs, outputs / groups, *kernel]`."""
    if groups <= 1:
        return move_axis(w, 0, -1)
    grouped = move_axis(reshape(w, (groups, w.shape[0] // groups, *w.shape[1:])), 1, -1)
    return reshape(grouped, (product(grouped.shape[:2]), *grouped.shape[2:]))
