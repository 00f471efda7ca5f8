"""The kernel of a chain: for each output row, it runs each stage on the rows that are needed."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.backends.cpu.irbuilder.instructions import Address
from ulna.backends.cpu.kernel import Job, Kernel, Launch
from ulna.backends.cpu.kernels.padding import fill, fill_pattern, strips
from ulna.backends.cpu.schedule.base import Schedule, typical_size
from ulna.backends.cpu.schedule.chains import Chain
from ulna.backends.cpu.schedule.row_dependences import RowRange, chain_rows
from ulna.ir import dims
from ulna.ir.dims import Dim, ceil_div, product


def chain_job(chain: Chain, stages: Sequence[Launch]) -> Job:
    """`stages` are the kernels of the chain's fusions. A work item is a row of the last stage."""
    jobs = [stage.job for stage in stages]
    schedule = Schedule(
        work_items=product(chain_rows(chain.stages[-1].fusion)),
        cycles=sum(job.schedule.cycles for job in jobs),
        by_rows=True,
        overlap=chain.lead / 2,
    )
    return Job(
        "Chain " + ", ".join(job.name for job in jobs),
        tuple(dict.fromkeys(layer for job in jobs for layer in job.layers)),
        schedule,
        _ChainKernel(chain, stages).generate,
        sum(job.multiply_adds for job in jobs),
        max(jobs, key=lambda job: typical_size(job.multiply_adds)).numbers,
    )


class _ChainKernel:
    def __init__(self, chain: Chain, stages: Sequence[Launch]) -> None:
        self._chain, self._stages, self._lead = chain, stages, chain.lead

    def generate(self, k: Kernel, begin: Dim, end: Dim) -> None:
        # Each stage's parameters are a part of the chain's own.
        parameters = []
        for stage in self._stages:
            parameters.append(k.parameter_block.at(len(k.needs)))
            k.needs += stage.needs
        self._fill_side_borders(k)
        images, height = chain_rows(self._chain.stages[-1].fusion)
        touched = (
            k.loop(1) if images == 1 else k.between(begin // height, ceil_div(end, height), images)
        )
        for image in touched:
            first = dims.maximum(begin - image * height, 0)
            stop = dims.minimum(end - image * height, height)
            for iteration in k.between(first, stop + self._lead, None, some=True):
                self._fill_border_rows(k, first, iteration)
                self._call_stages(k, parameters, image, first, iteration)

    def _new_rows(
        self, rows: RowRange, first: Dim, iteration: Dim, low: Dim, high: Dim
    ) -> tuple[Dim, Dim]:
        """The range of a stage's rows, within `low` and `high`, that `iteration` computes.

        `first` is the first row of the last stage that this call computes.
        """
        end = rows.rate * (iteration - self._lead) + rows.high + 1
        start = dims.maximum(end - rows.rate, rows.rate * first + rows.low, low)
        return start, dims.minimum(end, high)

    def _call_stages(
        self, k: Kernel, parameters: Sequence[Address], image: Dim, first: Dim, iteration: Dim
    ) -> None:
        for (fusion, rows), stage, own in zip(
            self._chain.stages, self._stages, parameters, strict=True
        ):
            height = chain_rows(fusion)[1]
            start, end = (
                n + image * height for n in self._new_rows(rows, first, iteration, 0, height)
            )
            with k.when(k.integer(start) < k.integer(end)):
                k.call(stage.kernel, own, start, end, k.scratch.address)

    def _fill_border_rows(self, k: Kernel, first: Dim, iteration: Dim) -> None:
        """Write the padding rows above and below an image, which also use the ring buffer."""
        for padding in self._chain.paddings:
            (rows, size), shape = self._chain.rings[padding.view.buffer], padding.view.shape
            (above, below), length = padding.op.pads[1], product(shape[2:])
            for low, high in ((0, above), (shape[1] - below, shape[1])):
                if low != high:
                    for row in k.between(*self._new_rows(rows, first, iteration, low, high), None):
                        strip = (row % size * length, 1, 0, length)
                        fill(k, k.writing(padding.view), strip, fill_pattern(padding))

    def _fill_side_borders(self, k: Kernel) -> None:
        """Nothing overwrites a ring's left and right borders, so they are filled once."""
        for padding in self._chain.paddings:
            size = self._chain.rings[padding.view.buffer].size
            for strip in strips((size, *padding.view.shape[2:]), ((0, 0), *padding.op.pads[2:])):
                fill(k, k.writing(padding.view), strip, fill_pattern(padding))
