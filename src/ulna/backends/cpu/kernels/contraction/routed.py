"""The inner loop of a product whose lanes each take their inputs in an order of their own."""

from __future__ import annotations

from ulna.backends.cpu.irbuilder.vector import concat
from ulna.backends.cpu.kernel import Kernel
from ulna.backends.cpu.kernels.contraction.plain import Contraction, Sums, Tap
from ulna.backends.cpu.lowering.routes import WINDOW
from ulna.ir.dims import Dim
from ulna.ir.types import UINT8


class RoutedContraction(Contraction):
    def accumulate(self, k: Kernel, sums: Sums, tap: Tap) -> None:
        (place,), each = self.others, WINDOW // self.op.dot.depth
        regular = self.op.run // WINDOW * each
        for step in k.loop(regular):
            self.fetch_ahead(tap, step, 1)
            self._step(sums, tap, step, step // each * WINDOW)
        if place.shape[-1] > 1:
            plan = k.reading(place) + place.offset((tap.panel, tap.number, 0))
            for n in k.loop(k.index(plan.vector(0))):
                self._step(sums, tap, regular + n, k.index(plan.vector(n + 1)))

    def _step(self, sums: Sums, tap: Tap, step: Dim, start: Dim) -> None:
        dot, width = self.op.dot, self.isa.vector_bytes
        # A step has so many registers of routes, and as many for each vector of columns.
        each = self.lanes * dot.depth // width
        count = each * (1 + len(sums[0]))
        spare = self.isa.registers - len(sums) * len(sums[0]) - 2 * each - 1
        held = tap.weights + step * self.step_size
        sources = [held.for_rereading() if count - n > spare else held for n in range(count)]
        for row, x in zip(sums, tap.inputs, strict=True):
            window = x.vector(start, WINDOW)
            loads = (source.vector(n * width, width) for n, source in enumerate(sources))
            routes = (next(loads).bits_as(UINT8) for _ in range(each))
            inputs = concat([self.isa.shuffle_bytes(window, route) for route in routes])
            for total in row:
                column = concat([next(loads) for _ in range(each)])
                total.set(dot.add(total.get(), inputs, column))
