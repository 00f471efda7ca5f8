"""`ulna profile`."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import ulna
from ulna.cli.console import bar, show, show_feed, show_json, show_sections, styled, table
from ulna.cli.declarations import Option
from ulna.cli.parameters import AsJson, InputOptions, LoadOptions, ModelPath
from ulna.files import replacing
from ulna.ir.nodes import Layer
from ulna.runtime.settings import Settings
from ulna.tools.inputs.feed import arrays_of
from ulna.tools.outputs.formatting import elide_middle, format_count, format_seconds, pluralize
from ulna.tools.outputs.overwriting import refuse_overwriting
from ulna.tools.performance.latency import prepare_for
from ulna.tools.performance.profiling import chrome_trace, describe_kernel, kernel_share


def profile(
    model: ModelPath,
    inputs: InputOptions,
    loading: LoadOptions,
    top: Annotated[
        int | None, Option(min=1, metavar="N", help="Show only the N slowest kernels.")
    ] = None,
    repeats: Annotated[int, Option(min=1, metavar="N", help="Report the median of N runs.")] = 15,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write a Chrome trace, for Perfetto.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time each kernel, after fusion."""
    keywords = loading.keywords(model)
    options = Settings.parse(keywords).options
    loaded = ulna.load(model, **keywords)
    refuse_overwriting([trace], [model, *inputs.runs(loaded).contents])
    feed = inputs.one_feed(loaded)
    prepare_for(loaded, arrays_of(feed))
    kernels = loaded.profile(*arrays_of(feed), repeats=repeats)
    total = sum(kernel.seconds for kernel in kernels)
    if trace:
        with replacing(trace) as file:
            file.write(json.dumps(chrome_trace(kernels, options)).encode())
    shown = sorted(kernels, key=lambda kernel: -kernel.seconds)[:top] if top else kernels
    if as_json:
        show_json({"seconds": total, "kernels": [describe_kernel(one, options) for one in shown]})
        return
    slowest = max((kernel.seconds for kernel in kernels), default=0)
    rows = (
        [
            kernel.name,
            covered(kernel.layers),
            kernel.backend + f" x{kernel.threads}" * (kernel.threads > 1),
            f"{share:.0%}" if (share := kernel_share(kernel, options)) else "",
            format_seconds(kernel.seconds),
            f"{kernel.seconds / (total or 1):.1%}",
            bar(kernel.seconds / (slowest or 1), 12),
        ]
        for kernel in shown
    )
    show_feed(feed)
    headings = ["~kernel", "~layers", "<backend", ">of peak", ">time", ">share", "<"]
    most = max((kernel.threads for kernel in kernels), default=1)
    threads = "1 thread" if most == 1 else f"up to {most} threads"
    summary = f"{pluralize(len(kernels), 'kernel')} on {threads}"
    if work := sum(kernel.multiply_adds for kernel in kernels):
        summary += f", with {format_count(work)} multiply-adds"
    show_sections([table(headings, rows), styled(f"{format_seconds(total)} in {summary}", "bold")])
    if trace:
        show(f"Wrote {trace}; open it at ui.perfetto.dev")


def covered(layers: Sequence[Layer]) -> str:
    """The layers' indices, as `ulna inspect --layers` lists them, and their operators."""
    ordered = sorted(layers, key=lambda layer: layer.index)
    numbers = {layer.index for layer in ordered}
    firsts, lasts = (sorted(n for n in numbers if n + step not in numbers) for step in (-1, 1))
    listed = ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
    counts = Counter(layer.operator for layer in ordered)
    operators = " + ".join(name if n == 1 else f"{n} {name}" for name, n in counts.items())
    return f"{elide_middle(listed, 16)} {operators}"
