"""Time each model of a catalog on Ulna and its peers, inputs and outputs included."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import ulna
from benchmarks import common
from benchmarks.catalog import Entry, is_float_model
from benchmarks.engines import ENGINES, OpenVINO, OpenVINOBfloat16, Ulna, as_list, peers_for
from ulna.ops.multiply_adds import multiply_adds
from ulna.options import Options
from ulna.tools.graphs import with_shapes
from ulna.tools.outputs.formatting import format_seconds
from ulna.tools.peers import OWN_ENGINES
from ulna.tools.performance.profiling import share_of_peak
from ulna.tools.performance.timing import time_interleaved

Result = dict[str, Any]
# The engines that may run in a lower precision, and the errors at which they count as wrong.
_MAX_REDUCED_ERRORS = {Ulna.name: 0.1, OpenVINOBfloat16.name: math.inf}


def count_multiply_adds(entry: Entry) -> int | None:
    """The multiply-adds in one run, or None if their number depends on the data."""
    graph = ulna.read(entry.path)
    shapes = {name: x.shape for name, x in zip(graph.inputs, entry.arrays, strict=True)}
    count = multiply_adds(with_shapes(graph, shapes))
    return count if isinstance(count, int) else None


def measure(entry: Entry, arguments: argparse.Namespace) -> Result:
    """Check every engine's answer, then time those that are right."""
    engines = [Ulna(entry.path, arguments.threads, **common.ulna_options(arguments))]
    engines += [
        peer(entry.path, arguments.threads) for peer in peers_for(entry.path, arguments.peer)
    ]
    is_reduced = arguments.precision != "float32" and is_float_model(entry.numbers)
    has_openvino = OpenVINO in map(type, engines)
    if is_reduced and has_openvino and OpenVINOBfloat16.is_native():
        engines.append(OpenVINOBfloat16(entry.path, arguments.threads))
    calls, errors, faults = {}, {}, {}
    for engine in engines:
        try:
            call = engine.bind(entry.arrays)
            found = entry.check(as_list(call()))
        except Exception as error:
            faults[engine.name] = common.first_line(error)
            continue
        errors[engine.name] = found.error
        is_close = is_reduced and found.error <= _MAX_REDUCED_ERRORS.get(engine.name, 0)
        # The model's own engine is timed even if it is off, as when its int8 kernels saturate.
        if found.holds or is_close or type(engine) is OWN_ENGINES.get(entry.path.suffix):
            calls[engine.name] = call
        else:
            faults[engine.name] = f"wrong: error {found.error:.3g}, allowed {found.allowed:.3g}"
    timings = time_interleaved(calls, arguments.seconds, arguments.rounds)
    seconds = {name: timing.median for name, timing in timings.items()}
    result = {"file": entry.path.name, "group": entry.group, "numbers": entry.numbers}
    result |= {"seconds": seconds, "errors": errors, "faults": faults}
    ours = seconds.get(Ulna.name)
    theirs = [s for name, s in seconds.items() if name not in _MAX_REDUCED_ERRORS]
    if ours and OpenVINOBfloat16.name in seconds:
        result["bfloat16_ratio"] = seconds[OpenVINOBfloat16.name] / ours
    if ours and theirs:
        result["ratio"] = min(theirs) / ours
    if ours and arguments.backend == "cpu" and (count := count_multiply_adds(entry)):
        numbers = "float32" if is_float_model(entry.numbers) else "int8"
        share = share_of_peak(count, numbers, ours, Options(arguments.threads, isa=arguments.isa))
        result |= {"multiply_adds": count, "peak_share": share}
    return result


def group_means(results: Sequence[Result]) -> dict[str, Result]:
    """Each group's capped geometric mean of the speed ratios, and how many models it covers."""
    groups: dict[str, Result] = {}
    for group in dict.fromkeys(result["group"] for result in results):
        members = [result for result in results if result["group"] == group]
        if ratios := [result["ratio"] for result in members if "ratio" in result]:
            mean = common.capped_mean(ratios)
            groups[group] = {"ratio": mean, "timed": len(ratios), "models": len(members)}
    return groups


HEADINGS = ("model", *ENGINES, "ratio", "of peak")


def cells(result: Result) -> list[str]:
    def time_of(engine: str) -> str:
        if engine in result["seconds"]:
            return format_seconds(result["seconds"][engine])
        if engine in result["faults"]:
            return "wrong" if engine in result["errors"] else "fails"
        return "-"

    ratio = f"{result['ratio']:.2f}x" if "ratio" in result else "-"
    share = f"{result['peak_share']:.0%}" if "peak_share" in result else "-"
    return [result["file"], *map(time_of, ENGINES), ratio, share]


def measure_all(entries: Iterable[Entry], arguments: argparse.Namespace) -> list[Result]:
    results = []
    common.print_row(HEADINGS)
    for entry in entries:
        results.append(measure(entry, arguments))
        common.print_row(cells(results[-1]))
    return results


def print_errors(results: Sequence[Result]) -> None:
    """Each model's error in the lower precision, beside OpenVINO's in bfloat16 if it ran."""
    print()
    common.print_row(("model", "error", "bf16 error", "bf16 ratio"))
    for result in results:
        errors = (result["errors"].get(engine.name) for engine in (Ulna, OpenVINOBfloat16))
        ratio = f"{result['bfloat16_ratio']:.2f}x" if "bfloat16_ratio" in result else "-"
        common.print_row(
            [result["file"], *("-" if e is None else f"{e:.1e}" for e in errors), ratio]
        )
    if ratios := [result["bfloat16_ratio"] for result in results if "bfloat16_ratio" in result]:
        print(f"Against OpenVINO in bfloat16: {common.capped_mean(ratios):.2f}x")


def summarize(results: Sequence[Result], arguments: argparse.Namespace) -> int:
    """Print the means and failures, and save the results. Returns 1 if Ulna failed or was wrong."""
    groups = group_means(results)
    print(f"\nGeometric means, no model counting for more than {common.RATIO_CAP:g}x:")
    for group, mean in groups.items():
        print(f"  {group:<10} {mean['ratio']:.2f}x on {mean['timed']} of {mean['models']} models")
    if arguments.precision != "float32":
        print_errors(results)
    for result in results:
        for engine, fault in result["faults"].items():
            print(f"{engine} on {result['file']}: {fault}")
    common.save(arguments, {"models": results, "groups": groups})
    return int(any(Ulna.name in result["faults"] for result in results))


def main(argv: Sequence[str] | None = None) -> int:
    parser = common.parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each engine and model")
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args(argv)
    return summarize(measure_all(common.select_entries(arguments), arguments), arguments)


if __name__ == "__main__":
    sys.exit(main())
