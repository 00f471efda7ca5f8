"""`ulna run`."""

import dataclasses
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import ulna
from ulna.cli.console import (
    EXIT_FAILURE,
    show,
    show_error,
    show_feed,
    show_json,
    show_sections,
    styled,
)
from ulna.cli.declarations import Option
from ulna.cli.parameters import AsJson, InputOptions, LoadOptions, ModelPath, option
from ulna.cli.summaries import one_line_summary, sections
from ulna.errors import InputError, UlnaError
from ulna.runtime.model import LayerOutput
from ulna.tools.inputs.arguments import RunPlan
from ulna.tools.inputs.feed import Feeder, PreparedInput, arrays_of
from ulna.tools.labels import read_labels
from ulna.tools.numpy_files import write_npz
from ulna.tools.outputs.formatting import format_seconds, pluralize
from ulna.tools.outputs.layer_dumps import debug_line, write_layer_output
from ulna.tools.outputs.overwriting import refuse_overwriting
from ulna.tools.outputs.summary import OutputSummary, summarize
from ulna.tools.performance.latency import warm_latency

# A run that takes longer than this is not repeated just to measure its warm latency.
LONG_RUN_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class OutputOptions:
    labels: Annotated[
        Path | None,
        option(
            "Outputs",
            "--labels",
            "-l",
            metavar="FILE",
            help="Class names, to show the top classes.",
        ),
    ] = None
    top: Annotated[
        int, Option(min=1, metavar="N", help="How many classes to show.", panel="Outputs")
    ] = 5
    output: Annotated[
        Path | None,
        option(
            "Outputs",
            "--output",
            "-o",
            metavar="PATH",
            help="Save the outputs: a .npz file, or a folder for many runs.",
        ),
    ] = None
    debug: Annotated[
        bool, option("Outputs", "--debug", help="Print a JSON line for each output of each layer.")
    ] = False
    debug_dir: Annotated[
        Path | None,
        option("Outputs", metavar="FOLDER", help="Write each layer's outputs as .npy files."),
    ] = None

    @property
    def is_debugging(self) -> bool:
        return self.debug or self.debug_dir is not None

    def on_layer(self, found: LayerOutput) -> None:
        if self.debug:
            print(debug_line(found.layer, found.slot, found.data))
        if self.debug_dir:
            self.debug_dir.mkdir(parents=True, exist_ok=True)
            write_layer_output(self.debug_dir, found.layer, found.slot, found.data)


class RunReport(NamedTuple):
    feed: dict[str, PreparedInput]
    summaries: list[OutputSummary]
    seconds: float

    def as_json(self) -> dict[str, Any]:
        inputs = {name: fed.note for name, fed in self.feed.items()}
        return {"inputs": inputs, "outputs": self.summaries, "seconds": self.seconds}


def run(
    model: ModelPath,
    inputs: InputOptions,
    outputs: OutputOptions,
    loading: LoadOptions,
    as_json: AsJson = False,
) -> None:
    """Run a model and show its outputs. With a folder or a glob, run it once for each file."""
    labels = None if outputs.labels is None else read_labels(outputs.labels)
    loaded = ulna.load(model, **loading.keywords(model))
    runs = inputs.runs(loaded)
    feeder = inputs.feeder(loaded)
    if runs.each:
        _run_many(feeder, runs, outputs, labels, as_json)
        return
    if outputs.output and outputs.output.suffix.lower() != ".npz":
        raise InputError(f"--output: expected a file that ends in .npz, but got {outputs.output}")
    refuse_overwriting([outputs.output], [model, outputs.labels, *runs.contents])
    feed = feeder.feed(runs.common)
    # With --debug, standard output is JSON lines and nothing else.
    to_stderr = outputs.debug
    if not as_json:
        show_feed(feed, to_stderr)
    compilations = loaded.compilations
    result = _run_once(loaded, feed, outputs, labels, outputs.output)
    is_long = result.seconds > LONG_RUN_SECONDS and loaded.compilations == compilations
    warm = None if is_long or outputs.is_debugging else warm_latency(loaded, arrays_of(feed))
    if as_json:
        show_json(result.as_json() | {"warm_seconds": warm})
        return
    show_sections(sections(result.summaries), to_stderr)
    show("", stderr=to_stderr)
    if outputs.output:
        show(f"Wrote {outputs.output}", stderr=to_stderr)
    if outputs.debug_dir:
        show(f"Wrote each layer's outputs to {outputs.debug_dir}", stderr=to_stderr)
    if not outputs.is_debugging:
        _show_latency(loaded, result.seconds, warm)


def _run_once(
    model: ulna.Model,
    feed: dict[str, PreparedInput],
    outputs: OutputOptions,
    labels: Sequence[str] | None,
    path: Path | None,
) -> RunReport:
    arrays = arrays_of(feed)
    start = time.perf_counter()
    found = model.debug(outputs.on_layer, *arrays) if outputs.is_debugging else model.run(*arrays)
    seconds = time.perf_counter() - start
    if path:
        write_npz(path, found)
    return RunReport(feed, summarize(model, found, labels, outputs.top), seconds)


def _show_latency(model: ulna.Model, first: float, warm: float | None) -> None:
    places = model.placement
    backends = ", ".join(dict.fromkeys(place.backend for place in places))
    detail = "the first run" if warm is None else f"the first run took {format_seconds(first)}"
    latency = styled(format_seconds(warm or first), "bold")
    show("Latency:", latency, styled(f"on {backends} ({detail})" if places else "", "dim"))
    if declined := sum(place.reason is not None for place in places):
        show(
            styled(f"{pluralize(declined, 'layer')} fell back; `ulna inspect` says why.", "yellow")
        )


def _run_many(
    feeder: Feeder,
    runs: RunPlan,
    outputs: OutputOptions,
    labels: Sequence[str] | None,
    as_json: bool,
) -> None:
    """Run on each file from the model's initial state. A file that fails does not stop the rest."""
    from ulna.cli.progress import Progress

    if outputs.is_debugging:
        raise InputError("--debug and --debug-dir are for one run, not for a folder or a glob")
    files = [Path(str(source.content)) for source in runs.each]
    targets = _targets(files, outputs.output)
    refuse_overwriting(targets.values(), runs.contents)
    width, failures = max(len(str(file)) for file in files), 0
    with Progress(len(files)) as progress:
        for source, file in zip(runs.each, files, strict=True):
            try:
                feeder.model.reset()
                feed = feeder.feed([*runs.common, source])
                result = _run_once(feeder.model, feed, outputs, labels, targets.get(file))
            except (UlnaError, OSError) as error:
                failures += 1
                with progress.step():
                    show_error(error if str(file) in str(error) else UlnaError(f"{file}: {error}"))
                    if as_json:
                        show_json({"file": file, "error": str(error)})
                continue
            with progress.step():
                if as_json:
                    show_json({"file": file} | result.as_json())
                else:
                    show(f"{file!s:<{width}} ", one_line_summary(result.summaries))
    done = f"Ran {len(files) - failures} of {pluralize(len(files), 'file')}"
    show(f"{done}; the outputs are in {outputs.output}" if targets else done, stderr=True)
    if failures:
        raise SystemExit(EXIT_FAILURE)


def _targets(files: Sequence[Path], folder: Path | None) -> Mapping[Path, Path]:
    """Each file's output path. It keeps the file's subfolder and suffix, so that it is unique."""
    if folder is None:
        return {}
    if folder.suffix.lower() == ".npz":
        raise InputError(f"--output: expected a folder for a .npz file from each run, not {folder}")
    root = os.path.commonpath([Path(os.path.abspath(file)).parent for file in files])  # noqa: PTH100
    targets = {file: folder / f"{os.path.relpath(file, root)}.npz" for file in files}
    for parent in {target.parent for target in targets.values()}:
        parent.mkdir(parents=True, exist_ok=True)
    return targets
