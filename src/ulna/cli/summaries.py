"""How `ulna run` shows a model's outputs."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from ulna.cli.console import bar, styled, table
from ulna.tools.outputs.formatting import elide_middle, format_type
from ulna.tools.outputs.summary import OutputSummary, RankedClass


def _number(number: complex | None) -> str:
    return f"{number:.4g}" if isinstance(number, float | complex) else str(number)


def sections(summaries: Sequence[OutputSummary]) -> Iterator[RenderableType]:
    for summary in summaries:
        if summary.top is None:
            yield _values(summary)
        for item, ranking in enumerate(summary.top or ()):
            is_only = len(summary.top or ()) == 1
            yield _classes(summary.name if is_only else f"{summary.name}[{item}]", ranking)


def _values(summary: OutputSummary) -> Text:
    lines = [styled(summary.name, "bold") + styled(f" {format_type(summary.dtype, summary.shape)}")]
    lines.append(styled("  " + " ".join(map(_number, summary.first)) + " …" * summary.has_more))
    if summary.argmax is not None and len(summary.first) > 1:
        figures = f"min {_number(summary.min)}, mean {_number(summary.mean)}, {_peak(summary)}"
        lines.append(styled(f"  {figures}", "dim"))
    return Text("\n").join(lines)


def _peak(summary: OutputSummary) -> str:
    if summary.argmax is None:
        return " ".join(map(_number, summary.first))
    return f"max {_number(summary.max)} at {summary.argmax}"


def _classes(title: str, ranking: Sequence[RankedClass]) -> RenderableType:
    is_softmax = any(one.probability not in (None, one.score) for one in ranking)
    rows = (
        [
            one.number,
            styled(one.label, "bold" if one is ranking[0] else ""),
            *[_number(one.score)] * is_softmax,
            _format_probability(one),
            bar(one.probability or 0),
        ]
        for one in ranking
    )
    return table([">class", f"~{title}", ">score", *[">softmax"] * is_softmax, "<"], rows)


def _format_probability(one: RankedClass) -> str:
    return _number(one.score) if one.probability is None else f"{one.probability:.1%}"


def one_line_summary(summaries: Sequence[OutputSummary]) -> str:
    best = [ranking[0] for summary in summaries for ranking in summary.top or ()]
    if best:
        return "; ".join(f"{_format_probability(one):>6}  {one.label}" for one in best)
    return "; ".join(f"{elide_middle(one.name, 24)}: {_peak(one)}" for one in summaries)
