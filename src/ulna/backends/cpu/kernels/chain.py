"""The kernel of a chain: for each last row, call each member for the rows that it newly needs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ulna.backends.cpu.kernel import Job, Kernel, Launch
from ulna.backends.cpu.kernels.padding import fill, pattern, strips
from ulna.backends.cpu.lowering.tiled import typical_size
from ulna.backends.cpu.schedule.chains import Chain, Rows, rows_of
from ulna.ir import dims
from ulna.ir.dims import Dim, ceil_div, product
from ulna.ops.movement import Pad


def chain_job(chain: Chain, members: Sequence[Launch]) -> Job:
    images, height = rows_of(chain.stages[-1].fusion)
    every = [stage.rows for stage in chain.stages] + [rows for rows, _ in chain.rings.values()]
    # A stretch begins this many turns early, while the first stages get ahead of the last.
    lead = max(math.ceil((high - low + 1) / rate) - 1 for rate, low, high in every)

    def generate(k: Kernel, begin: Dim, end: Dim) -> None:
        blocks = []
        for member in members:
            blocks.append(k.block.at(len(k.needs)))
            k.needs += member.needs
        _fill_sides(k, chain)
        for image in (
            k.loop(1) if images == 1 else k.between(begin // height, ceil_div(end, height), images)
        ):
            first = dims.maximum(begin - image * height, 0)
            stop = dims.minimum(end - image * height, height)
            for turn in k.between(first, stop + lead, None, some=True):

                def new(
                    rows: Rows, low: Dim, high: Dim, turn: Dim = turn, first: Dim = first
                ) -> tuple[Dim, Dim]:
                    after = rows.rate * (turn - lead) + rows.high + 1
                    start = dims.maximum(after - rows.rate, rows.rate * first + rows.low, low)
                    return start, dims.minimum(after, high)

                for border in chain.borders:
                    assert isinstance(border.node.op, Pad)
                    (rows, size), shape = chain.rings[border.view.buffer], border.view.shape
                    (above, below), length = border.node.op.pads[1], product(shape[2:])
                    for low, high in ((0, above), (shape[1] - below, shape[1])):
                        for row in k.between(*new(rows, low, high), None) if low != high else ():
                            strip = (row % size * length, 1, 0, length)
                            fill(k, k.writing(border.view), strip, pattern(border))
                for (fusion, rows), member, block in zip(
                    chain.stages, members, blocks, strict=True
                ):
                    start, after = (
                        n + image * rows_of(fusion)[1] for n in new(rows, 0, rows_of(fusion)[1])
                    )
                    with k.when(k.integer(start) < k.integer(after)):
                        k.call(member.kernel, block, start, after, k.scratch.address)

    jobs = [member.job for member in members]
    heaviest = max(jobs, key=lambda job: typical_size(job.multiply_adds))
    return Job(
        "Chain " + ", ".join(job.name for job in jobs),
        tuple(dict.fromkeys(layer for job in jobs for layer in job.layers)),
        images * height,
        sum(job.cycles for job in jobs),
        generate,
        sum(job.multiply_adds for job in jobs),
        heaviest.numbers,
        overlap=lead / 2,
    )


def _fill_sides(k: Kernel, chain: Chain) -> None:
    """Nothing overwrites a ring's side borders, so they are filled once."""
    for border in chain.borders:
        assert isinstance(border.node.op, Pad)
        _, size = chain.rings[border.view.buffer]
        for strip in strips((size, *border.view.shape[2:]), ((0, 0), *border.node.op.pads[2:])):
            fill(k, k.writing(border.view), strip, pattern(border))
