"""Quantizing a product's inputs to int8, in groups that each have their own scale.

A group's scale is the row's float `unit` times a whole number, its multiplier. Without an int32 dot
product, products are summed in 16-bit lanes, and a group is the inputs that one lane sums. The
scale is chosen so that the lane cannot overflow, whatever the weights are. The multiplier then
costs nothing, since the instruction that widens the lanes (pmaddwd) multiplies anyway.

A row is quantized on its own, so its results do not depend on the other rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

from ulna.backends.codegen.buffers import Buffer
from ulna.backends.codegen.indices import unflatten
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.gemm.blocks.decoding import code_range
from ulna.backends.cpu.gemm.blocks.packing import STEP, PanelLayout, byte_dot
from ulna.backends.cpu.irbuilder.function import Variable
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.irbuilder.vector import Vector, concat, fold_lanes
from ulna.backends.cpu.kernel import Job, Kernel
from ulna.backends.cpu.kernels.iteration import work_items
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.schedule.base import Schedule
from ulna.backends.cpu.schedule.tiled_op import TiledOp
from ulna.ir.dims import Dim
from ulna.ir.types import FLOAT32, INT8, INT16, UINT8, UINT32, TensorType

_LARGEST_INPUT, _LARGEST_INT16 = 127, 2**15 - 1
# The reciprocal of a smaller unit could overflow.
_SMALLEST_UNIT = 2.0**-120


@dataclass(frozen=True)
class InputFormat:
    """A quantized row is a record for each `run` of inputs, and then the row's float32 unit.

    A record has the int8 inputs, and then these 32-bit words:
    - For each `span` of the inputs: the int16 multipliers of its two groups. Inputs 0 and 1 of
      every four are in the first group, and 2 and 3 in the second. With no `lane_limit`, the span
      is one group, and its multiplier is a float.
    - If `zero` is not 0: what the weights' zero point adds to the run's integer sum.
    - With `has_sum`: the float sum of the inputs in units, for the weights' offset to multiply.
    """

    run: int
    span: int
    # A group's positive inputs, and its negative ones, each sum to at most this.
    lane_limit: int | None
    zero: int
    has_sum: bool

    @staticmethod
    def for_weights(layout: PanelLayout, isa: Isa) -> InputFormat:
        run, (largest, zero) = layout.run, code_range(layout)
        has_sum = bool(layout.format.offset)
        if byte_dot(isa):
            return InputFormat(run, run, None, zero, has_sum)
        # A span is short enough that the limit seldom makes a scale coarser than plain int8's.
        span = run if largest < 64 else 2 * STEP
        return InputFormat(run, span, _LARGEST_INT16 // largest, zero, has_sum)

    @property
    def correction_at(self) -> int:
        return self.run + 4 * (self.run // self.span)

    @property
    def sum_at(self) -> int:
        return self.correction_at + 4 * bool(self.zero)

    @property
    def size(self) -> int:
        """The bytes in a record."""
        return self.sum_at + 4 * self.has_sum

    @property
    def largest_multiplier(self) -> int:
        """The largest multiplier with which the sum of a run still fits in int32."""
        return 2**15 * self.span // self.run - 1 if self.lane_limit else 2**21


class QuantizeInputs(TiledOp):
    """From float32 `[..., depth]` to uint8 `[row, byte]` in `format`."""

    format: InputFormat

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.shape, UINT8)

    def schedule(self, fusion: Fusion, machine: Machine, by_rows: bool) -> Schedule:
        assert fusion.anchor
        elements = fusion.anchor.inputs[0].type.size
        cycles = elements * machine.core.block_quantizing_cycles
        return Schedule(work_items=self.shape[0], cycles=cycles)

    def job(self, fusion: Fusion, schedule: Schedule, isa: Isa) -> Job:
        assert fusion.anchor
        x = fusion.views[fusion.anchor.inputs[0]]

        def generate(k: Kernel, begin: Dim, end: Dim) -> None:
            quantizer = _RowQuantizer(k, self.format, int(x.shape[-1]))
            for row in work_items(k, begin, end, schedule.work_items):
                source = k.reading(x) + x.offset((*unflatten(row, x.shape[:-1]), 0))
                quantizer.quantize(source, k.writing(fusion.view) + fusion.view.offset((row, 0)))

        return Job("Quantize", fusion.layers, schedule, generate)


def _larger(a: Vector, b: Vector) -> Vector:
    """The larger of two magnitudes. Compared by their bits, NaN is the largest of all."""
    return a.bits_as(UINT32).at_least(b.bits_as(UINT32)).bits_as(FLOAT32)


class _RowQuantizer:
    def __init__(self, k: Kernel, format: InputFormat, depth: int) -> None:
        self.k, self.format, self.depth = k, format, depth
        self.lanes = min(format.span, k.isa.lanes(FLOAT32))
        # The least scale for each span, as a vector in which every lane has its own group's.
        layout = TensorType((1, depth // format.span * self.lanes), FLOAT32)
        self.least_scales = k.writing(Buffer(layout, ring=1).view)

    def quantize(self, x: Pointer, row: Pointer) -> None:
        k, format, lanes = self.k, self.format, self.lanes
        x, row, runs = x.for_stepping(), row.for_stepping(), self.depth // format.run
        largest = Variable(k.constant(0, FLOAT32, lanes))
        for span in k.loop(self.depth // format.span):
            least_scale = self._least_scale(self._vectors(x, span))
            self.least_scales.for_stepping().put(span * lanes, least_scale)
            largest.set(_larger(largest.get(), least_scale))
        unit = fold_lanes(largest.get(), _larger) * (1 / (format.largest_multiplier - 1))
        # An infinite input makes the unit NaN too, and so all of the row's results.
        unit = unit.at_least(_SMALLEST_UNIT) + (unit - unit)
        row.as_type(UINT8).put(runs * format.size, unit.bits_as(UINT8))
        for run in k.loop(runs):
            self._quantize_run(x, run, (1 / unit).splat(lanes), row + run * format.size)

    def _vectors(self, x: Pointer, span: Dim) -> list[Vector]:
        size = self.format.span
        return [x.vector(span * size + n, self.lanes) for n in range(0, size, self.lanes)]

    def _least_scale(self, vectors: list[Vector]) -> Vector:
        """The finest scale at which the inputs fit in int8, and their groups keep to the limit."""
        limit, count = self.format.lane_limit, self.format.span // 2
        # Rounding may add 0.5 to each quantized input.
        room = limit - count / 2 if limit else math.inf
        bounds = []
        if room > _LARGEST_INPUT:
            peak = self._over_group(_larger, (x.apply("fabs") for x in vectors))
            bounds.append(peak * (1 / _LARGEST_INPUT))
        if room < count * _LARGEST_INPUT:
            # The larger of the positive and the negative part is (sum |x| + |sum x|) / 2.
            scaled = [x * (0.5 / room) for x in vectors]
            magnitudes = self._over_group(Vector.__add__, (x.apply("fabs") for x in scaled))
            bounds.append(magnitudes + self._over_group(Vector.__add__, scaled).apply("fabs"))
        return reduce(_larger, bounds)

    def _over_group(
        self, combine: Callable[[Vector, Vector], Vector], vectors: Iterable[Vector]
    ) -> Vector:
        """Reduce each group of a span, and leave the result in all of the group's lanes."""
        result = reduce(combine, vectors)
        for bit in (1 << n for n in range(self.lanes.bit_length() - 1)):
            if bit != STEP // 2 or not self.format.lane_limit:
                result = combine(result, result.shuffle(n ^ bit for n in range(self.lanes)))
        return result

    def _quantize_run(self, x: Pointer, run: Dim, per_unit: Vector, record: Pointer) -> None:
        format, isa, lanes = self.format, self.k.isa, self.lanes
        spans, codes, sums = format.run // format.span, [], []
        for n in range(spans):
            least_scale = self.least_scales.for_stepping().vector((run * spans + n) * lanes, lanes)
            # This rounds up, to at least 1.
            multiplier = isa.round_to_int32(least_scale.fma(per_unit, 0.501))
            inverse_scale = per_unit / multiplier.to(FLOAT32)
            own = [isa.round_to_int32(v * inverse_scale) for v in self._vectors(x, run * spans + n)]
            codes += own
            sums.append(reduce(Vector.__add__, own))
            if format.lane_limit:
                sums[-1] *= multiplier
                word = multiplier.bits_as(INT16).shuffle((0, STEP))
            else:
                word = multiplier.first(1).to(FLOAT32)
            record.put(format.run + 4 * n, word.bits_as(UINT8))
        record.put(0, isa.narrow(isa.narrow(concat(codes), INT16), INT8).bits_as(UINT8))
        total = fold_lanes(reduce(Vector.__add__, sums), Vector.__add__)
        if format.zero:
            record.put(format.correction_at, (total * -format.zero).bits_as(UINT8))
        if format.has_sum:
            in_units = total.to(FLOAT32) if format.lane_limit else total.to(FLOAT32) * word
            record.put(format.sum_at, in_units.bits_as(UINT8))
