"""`ulna inspect`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from rich.console import RenderableType

import ulna
from ulna.cli.console import bar, show, show_json, show_sections, styled, table
from ulna.cli.declarations import Option
from ulna.cli.parameters import AllLayers, AsJson, LoadOptions, ModelPath
from ulna.errors import InputError
from ulna.runtime.engine import ONLY_EXPECTED
from ulna.tools.graphs import batch_of_one, read_selected
from ulna.tools.inspection.drawing import draw_layers, draw_optimized, save_drawing
from ulna.tools.inspection.report import Inspection, LayerReport, inspect_model
from ulna.tools.outputs.formatting import (
    elide_middle,
    format_bytes,
    format_count,
    format_type,
    pluralize,
)
from ulna.tools.outputs.overwriting import refuse_overwriting


def inspect(
    model: ModelPath,
    loading: LoadOptions,
    layers: AllLayers = False,
    dot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Draw the graph: .dot, or with Graphviz .svg, .png, .pdf."),
    ] = None,
    optimized: Annotated[
        bool, Option("--optimized", help="Draw the graph after optimization.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a model's inputs, outputs, operators, memory and placement, or draw it."""
    if optimized and dot is None:
        raise InputError("--optimized is for a drawing: give --dot FILE as well")
    refuse_overwriting([dot], [model])
    options = loading.keywords(model)
    loaded, graph = ulna.load(model, **options), read_selected(model, options)
    found = inspect_model(loaded, graph)
    shapes = batch_of_one(graph)
    # If the inputs are all vectors, their dynamic axis is more likely a length than a batch.
    if any(len(shape) > 1 for shape in shapes.values()):
        # If the model rejects a batch of 1, the counts stay unknown.
        with suppress(InputError):
            found = _counted_at(shapes, found, model, options)
    if dot:
        save_drawing(draw_optimized(loaded) if optimized else draw_layers(graph, loaded), dot)
    if as_json:
        show_json(found)
        return
    show(_interface_table(found))
    listing = _layers(found.layers) if layers else _operators(found)
    show_sections([listing, *_fallbacks(found.layers), _totals(found)])
    if dot:
        show(f"Wrote {dot}")


def _counted_at(
    shapes: Mapping[str, tuple[int, ...]], found: Inspection, model: str, options: dict[str, Any]
) -> Inspection:
    """An inspection at `shapes`. Its inputs and outputs are `found`'s, to show dynamic axes."""
    options = options | {"input_shapes": options["input_shapes"] | shapes}
    fixed = inspect_model(ulna.load(model, **options), read_selected(model, options))
    assumed = {**found.default_shapes, **shapes}
    return replace(fixed, inputs=found.inputs, outputs=found.outputs, default_shapes=assumed)


def _interface_table(found: Inspection) -> RenderableType:
    ends = {"input": found.inputs, "output": found.outputs, "state": found.states}
    rows = [
        [styled(role, "dim"), x.name, format_type(x.dtype, x.shape), str(x.quantization or "")]
        for role, infos in ends.items()
        for x in infos
    ]
    return table(
        ["<", "name", "<type", "quantization" if any(row[3] for row in rows) else ""], rows
    )


def _work(count: int | None) -> str:
    return "?" if count is None else format_count(count) if count else ""


def _operators(found: Inspection) -> RenderableType:
    rows = (
        [
            one.operator,
            str(one.layers),
            ", ".join(
                backend if len(one.backends) == 1 else f"{backend} ({count})"
                for backend, count in one.backends.items()
            ),
            _work(one.multiply_adds),
            bar(one.multiply_adds / (found.multiply_adds or 1)),
        ]
        for one in found.operators
    )
    return table(["operator", ">layers", "backend", ">multiply-adds", "<"], rows)


def _layers(layers: Sequence[LayerReport]) -> RenderableType:
    rows = (
        [
            str(layer.index),
            layer.name,
            layer.operator,
            " ".join(layer.outputs.values()),
            _work(layer.multiply_adds),
            styled(layer.backend, "yellow" if layer.reason else ""),
        ]
        for layer in layers
    )
    return table([">#", "~layer", "<operator", "<output", ">multiply-adds", "<backend"], rows)


def _fallbacks(layers: Sequence[LayerReport]) -> Iterator[RenderableType]:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for layer in layers:
        if layer.reason and layer.reason != ONLY_EXPECTED:
            groups[layer.backend, layer.reason].append(elide_middle(layer.name, 40))
    if groups:
        rows = (
            [names[0] + (f" and {len(names) - 1} more" if names[1:] else ""), backend, reason]
            for (backend, reason), names in groups.items()
        )
        yield table(["fell back", "to", "reason"], rows)
    if any(layer.reason == ONLY_EXPECTED for layer in layers):
        yield styled(f"The backends are {ONLY_EXPECTED}.", "dim")


def _totals(found: Inspection) -> RenderableType:
    rows = [["layers", str(len(found.layers))]]
    rows += [[backend, device] for backend, device in found.devices.items()]
    if found.default_shapes:
        shapes = (f"{name} {list(shape)}" for name, shape in found.default_shapes.items())
        rows.append(["figures are for", ", ".join(shapes)])
    work = format_count(found.multiply_adds)
    if uncounted := sum(layer.multiply_adds is None for layer in found.layers):
        work += f", without {pluralize(uncounted, 'layer')} whose work depends on sizes or data"
    rows.append(["multiply-adds", work])
    if memory := found.memory:
        live = f"; at most {format_bytes(memory.live)} are live at once" if memory.arena else ""
        rows.append(["weights", format_bytes(memory.constants)])
        rows.append(["arena", format_bytes(memory.arena) + live])
    else:
        rows.append(["memory", "depends on the sizes; give --input-shape"])
    totals = table(["", ""], ([styled(name, "bold"), figure] for name, figure in rows))
    totals.show_header = False
    return totals
