"""Turn the JSON of `benchmarks.models` into Markdown tables, and an SVG chart."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from benchmarks.models import HEADINGS, cells

WIDTH, LEFT, RIGHT, TOP, ROW = 860, 300, 60, 56, 19
FASTER, SLOWER, INK, FAINT = "#2a7ab0", "#c8553d", "#24292f", "#d8dee4"


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(headings) - 1)]
    lines = ([cell.replace("|", r"\|") for cell in row] for row in (headings, rule, *rows))
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def setting(results: Mapping[str, Any]) -> str:
    threads = results["threads"]
    return f"{results['processor']}, {threads} thread{'s' * (threads > 1)}"


def markdown(results: Mapping[str, Any]) -> str:
    versions = ", ".join(f"{name} {n}" for name, n in results["versions"].items() if n)
    groups = (
        [group, f"{mean['timed']} of {mean['models']}", f"{mean['ratio']:.2f}x"]
        for group, mean in results["groups"].items()
    )
    models = sorted(results["models"], key=lambda model: model["group"])
    rows = ([f"`{model['file']}`", model["group"], *cells(model)[1:]] for model in models)
    tables = (
        markdown_table(["group", "models", "ratio to the fastest peer"], groups),
        markdown_table([HEADINGS[0], "group", *HEADINGS[1:]], rows),
    )
    return "\n".join([f"{setting(results)}. {versions}.\n", *tables])


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'


def chart(results: Mapping[str, Any]) -> str:
    """A bar for each model's speed ratio, by group. Bars are clipped at the end of the axis."""
    timed = [model for model in results["models"] if "ratio" in model]
    end = min(6, math.ceil(max((model["ratio"] for model in timed), default=1)))
    unit = (WIDTH - LEFT - RIGHT) / end
    bars, y = [], TOP
    for group, mean in results["groups"].items():
        y += ROW + 8
        bars.append(_text(12, y, f"{group}: {mean['ratio']:.2f}x", 'font-weight="bold"'))
        for model in sorted((m for m in timed if m["group"] == group), key=lambda m: -m["ratio"]):
            y, ratio = y + ROW, model["ratio"]
            length, colour = min(ratio, end) * unit, FASTER if ratio >= 1 else SLOWER
            bars += [
                _text(LEFT - 8, y, Path(model["file"]).stem, 'text-anchor="end"'),
                f'<rect x="{LEFT}" y="{y - 11}" width="{length:.1f}" height="14" fill="{colour}"/>',
                _text(LEFT + length + 5, y, f"{ratio:.2f}x"),
            ]
    scale = []
    for tick in range(1, end + 1):
        x, colour = LEFT + tick * unit, INK if tick == 1 else FAINT
        scale.append(f'<path d="M{x:.1f} {TOP + 8}V{y + 10}" stroke="{colour}"/>')
        scale.append(_text(x, TOP, f"{tick}x", 'text-anchor="middle"'))
    title = f"Ulna's speed over the fastest peer's ({setting(results)})"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 24}" '
            f'font-family="sans-serif" font-size="12" fill="{INK}">',
            '<rect width="100%" height="100%" fill="white"/>',
            _text(12, 26, title, 'font-size="15" font-weight="bold"'),
            *scale,
            *bars,
            "</svg>\n",
        ]
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, metavar="JSON")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also draw the chart here")
    arguments = parser.parse_args(argv)
    results = json.loads(arguments.results.read_text())
    sys.stdout.write(markdown(results))
    if arguments.svg:
        arguments.svg.write_text(chart(results), encoding="utf-8")


if __name__ == "__main__":
    main()
