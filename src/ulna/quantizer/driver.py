"""`quantize_model`."""

from __future__ import annotations

import dataclasses
import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ulna.api import compile, read, write
from ulna.errors import InputError, UnsupportedError
from ulna.formats import written_format
from ulna.ir.graph import Graph
from ulna.ir.sizes import bind_symbols
from ulna.ir.types import Array
from ulna.quantizer.assembly import Assembly
from ulna.quantizer.calibration import Calibration
from ulna.quantizer.data_free import with_int8_tables, with_int8_weights
from ulna.quantizer.judging import importance, judged_tensors
from ulna.quantizer.preparation import prepare
from ulna.quantizer.report import AccuracyError, QuantizedModel, Report, WiderLayer
from ulna.quantizer.samples import Samples
from ulna.quantizer.sites import Network, Site, real_operands
from ulna.quantizer.targets import FLOAT, Target, find_target
from ulna.quantizer.widths import Planner
from ulna.runtime.compiling.graphs import building
from ulna.runtime.compiling.selection import select
from ulna.runtime.model import Model
from ulna.runtime.settings import Settings
from ulna.runtime.sources import Location
from ulna.tools.comparison.output_error import (
    DEFAULT_MAX_ERROR,
    EXAMPLES,
    OutputError,
    RealModel,
    find_parts,
    measure_errors,
)
from ulna.tools.graphs import batch_of_one, with_shapes
from ulna.tools.inputs.feed import Feeder, arrays_of
from ulna.tools.inputs.samples import SampleSource, Tracker, read_samples, untracked
from ulna.tools.outputs.overwriting import refuse_overwriting
from ulna.tools.performance.latency import prepare_for
from ulna.tools.performance.timing import time_interleaved

MODES = ("static", "dynamic", "weights-only")
# Each round of widening aims this far below the budget, since its estimates are rough. After a few
# rounds it aims lower and lower, so that their number stays small.
_AIM, _PATIENT_ROUNDS = 0.9, 3
_TIMING_SECONDS = 0.25


def quantize_model(
    model: Location | Graph,
    samples: SampleSource | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    max_error: float | None = None,
    target: str = "cpu",
    mode: str | None = None,
    channels_last: bool = False,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    feeder: Callable[[Model], Feeder] = Feeder,
    track: Tracker = untracked,
) -> QuantizedModel:
    """Quantize a float model, measure the result, and write it to `output` if that is given.

    `model` is a graph or anything that `load` takes. `samples` is a folder or a glob of files, or
    an iterable of inputs as `Model.run` takes them. If the error on the held-back samples cannot be
    kept within `max_error`, nothing is written, and `AccuracyError` is raised.

    Options:
        max_error: the relative L2 error allowed in each part of each output; 0.1 by default.
        target: "cpu", or "ethos-u" for a model with only integers, its inputs and outputs included.
        mode: "static" (the default with samples), "dynamic" (without) or "weights-only".
        channels_last: write image inputs and outputs as NHWC.
        input_shapes, outputs, signature: as for `load`.
        feeder, track: how the command line reads files and shows progress.
    """
    path = None if output is None else Path(output)
    suffix = path.suffix.lower() if path else ""
    chosen, mode = find_target(target, suffix), mode or ("dynamic" if samples is None else "static")
    _check_options(samples is not None, max_error, chosen, mode)
    if path:
        _check_output(path, model)
    elif channels_last:
        raise InputError("channels_last is an option of the written file, but there is no output")
    settings = Settings.parse(
        {"input_shapes": input_shapes, "outputs": outputs, "signature": signature}
    )
    graph = building(lambda: select(model if isinstance(model, Graph) else read(model), settings))
    if chosen.is_integer_only:
        graph = with_shapes(graph, {**batch_of_one(graph), **graph.default_shapes})
    prepared, original = prepare(graph), compile(graph, specialize=False)

    with tempfile.TemporaryDirectory(prefix="ulna-") as folder:
        trial = Path(folder, f"model{suffix}") if path else None
        if samples is None:
            quantized = with_int8_weights(prepared, mode == "dynamic")
            report = _blank_report(mode)
            example = arrays_of(feeder(original).feed([]))
            tested = RealModel(
                compile(_as_written(quantized, trial, chosen), cache_dir=False), quantized
            )
        else:
            stored = Samples(read_samples(samples, feeder(original), track), Path(folder), track)
            job = _Job(prepared, original, stored, chosen, trial, max_error or DEFAULT_MAX_ERROR)
            quantized, report = job.static() if mode == "static" else job.data_free(mode)
            example, tested = stored.read(0), job.runnable(quantized)
        report = report._replace(
            **_sizes(model, prepared, quantized, trial), **_times(original, tested, example)
        )
    result = QuantizedModel(quantized, report)
    if not report.meets_budget:
        raise AccuracyError(result)
    if path:
        write(quantized, path, **({"channels_last": True} if channels_last else {}))
    return result


def _check_options(has_samples: bool, max_error: float | None, target: Target, mode: str) -> None:
    if mode not in MODES:
        raise InputError(f"expected a mode in {list(MODES)}, but got {mode!r}")
    if max_error is not None and not (isinstance(max_error, int | float) and max_error > 0):
        raise InputError(f"expected a maximum error above 0, but got {max_error!r}")
    if target.is_integer_only and not (has_samples and mode == "static"):
        raise InputError("an integer-only model needs samples, and the static mode")
    if not has_samples and (mode == "static" or max_error is not None):
        raise InputError("the static mode and a maximum error need samples")


def _check_output(path: Path, model: object) -> None:
    """Refuse now what would fail only after all the work."""
    written_format(path)
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    refuse_overwriting([path], [model])


def _blank_report(mode: str) -> Report:
    return Report(mode, [], None, 0, 0, 0, 0, math.nan, math.nan, [], {})


def _as_written(graph: Graph, trial: Path | None, target: Target) -> Graph:
    """`graph` after a trip through the file `trial`, since a format may round in more places."""
    if trial is None:
        return graph
    in_floats = write(graph, trial).get("float_layers")
    if in_floats and target.is_integer_only:
        raise UnsupportedError(f"these layers have no integer form: {', '.join(in_floats)}")
    return read(trial)


class _Job:
    """The quantization of one model on one set of samples."""

    def __init__(
        self,
        graph: Graph,
        original: Model,
        samples: Samples,
        target: Target,
        trial: Path | None,
        max_error: float,
    ) -> None:
        self._graph, self._samples, self._target = graph, samples, target
        self._trial, self._max_error = trial, max_error
        self._latest: tuple[Graph, RealModel] | None = None
        judged = dataclasses.replace(graph, outputs=judged_tensors(graph))
        self._judges_outputs = list(judged.outputs.items()) == list(graph.outputs.items())
        model = original.clone() if self._judges_outputs else samples.compile(judged)
        self._baseline = RealModel(model, judged)
        examples = samples.for_calibration("Running the float model", EXAMPLES)
        self._examples = list(map(self._baseline.run, examples))
        self._parts = find_parts(judged, self._examples)

    def runnable(self, graph: Graph) -> RealModel:
        if self._latest is None or self._latest[0] is not graph:
            written = _as_written(graph, self._trial, self._target)
            self._latest = graph, RealModel(self._samples.compile(written), graph)
        return self._latest[1]

    def _measure(self, graph: Graph) -> list[OutputError]:
        tested = self.runnable(graph)
        self._baseline.model.reset()
        samples = self._samples.held_back("Measuring the error")
        return measure_errors(
            self._parts, ((tested.run(x), self._baseline.run(x)) for x in samples)
        )

    def _report(self, mode: str, errors: list[OutputError]) -> Report:
        return _blank_report(mode)._replace(
            outputs=errors,
            max_error=self._max_error,
            calibration_samples=self._samples.calibration_count * (mode == "static"),
            held_back_samples=self._samples.held_back_count,
        )

    def data_free(self, mode: str) -> tuple[Graph, Report]:
        judged = dataclasses.replace(self._graph, outputs=judged_tensors(self._graph))
        graph = with_int8_weights(judged, mode == "dynamic")
        report = self._report(mode, self._measure(graph))
        if not self._judges_outputs:
            graph = with_int8_weights(self._graph, mode == "dynamic")
        return graph, report

    def static(self) -> tuple[Graph, Report]:
        """Calibrate once. Then widen, build and measure, until the budget holds."""
        is_integer_only = self._target.is_integer_only
        network = Network(self._graph, self._target)
        judged = dict(
            zip(judged_tensors(self._graph), judged_tensors(network.graph).values(), strict=True)
        )
        weights = importance(judged, self._parts, self._examples)
        calibration = Calibration(network, self._samples, weights)
        shapes = (value.shape for value in network.graph.inputs.values())
        sizes = bind_symbols(list(shapes), [array.shape for array in self._samples.read(0)])
        planner = Planner(calibration, sizes)
        if not is_integer_only:
            planner.take_bargains()
        aim, rounds = _AIM, 0
        while True:
            assembly = Assembly(calibration, planner.plan)
            graph = with_int8_tables(assembly.graph(judged))
            report = self._report("static", self._measure(graph))
            rounds += 1
            aim *= 1 if rounds < _PATIENT_ROUNDS else 0.7
            worst = report.error or 0
            if report.meets_budget or not planner.reduce_error(aim * self._max_error / worst):
                break
        if not self._judges_outputs:
            graph = with_int8_tables(assembly.graph(network.graph.outputs))
        return graph, report._replace(
            wider=list(_wider_layers(planner)), float_operators=_float_operators(network)
        )


def _wider_layers(planner: Planner) -> Iterator[WiderLayer]:
    """A row for each site that was widened, with those that cost the most accuracy first."""
    shares: dict[Site, list[float]] = {}
    for step in planner.steps:
        sites = list(step.change.widths)
        for site in sites:
            share = shares.setdefault(site, [0, 0])
            share[0] += step.gain / planner.first_error / len(sites)
            share[1] += max(step.cost, 0) / planner.first_time / len(sites)
    for site, (error, time) in sorted(shares.items(), key=lambda item: -item[1][0]):
        layers = [layer for x in site.values if x.node for layer in x.node.origin]
        name, operator = (layers[0].name, layers[0].operator) if layers else ("", "")
        dtype = "float32" if planner.plan.width(site) == FLOAT else "int16"
        yield WiderLayer(name, operator, dtype, error, time)


def _float_operators(network: Network) -> dict[str, int]:
    integer = set(network.nodes)
    computing = (n for n in network.graph.nodes if real_operands(n) and not n.op.copies_elements)
    return dict(Counter(node.op.name for node in computing if node not in integer).most_common())


def _sizes(source: object, before: Graph, after: Graph, trial: Path | None) -> dict[str, Any]:
    def constants(graph: Graph) -> int:
        return sum(value.data.nbytes for value in graph.readers if value.data is not None)

    if trial and isinstance(source, str | os.PathLike) and Path(source).is_file():
        written = sum(file.stat().st_size for file in trial.parent.glob(f"{trial.name}*"))
        # A file may keep its weights in others beside it.
        stored = Path(source).stat().st_size
        return {
            "float_bytes": stored if stored > constants(before) / 4 else constants(before),
            "bytes": written,
        }
    return {"float_bytes": constants(before), "bytes": constants(after)}


def _times(original: Model, tested: RealModel, arrays: Sequence[Array]) -> dict[str, Any]:
    calls = {}
    runs = {"float_seconds": (original, arrays), "seconds": (tested.model, tested.stored(arrays))}
    for name, (model, inputs) in runs.items():
        prepare_for(model, inputs)
        calls[name] = partial(model.run, *inputs)
    timings = time_interleaved(calls, _TIMING_SECONDS, rounds=3)
    return {name: timing.median for name, timing in timings.items()}
