"""`read`, `write`, `compile` and `load`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulna.errors import InputError
from ulna.limits import out_of_memory
from ulna.runtime.engine import Engine
from ulna.runtime.model import Model
from ulna.runtime.settings import Settings
from ulna.runtime.sources import GraphSource, Location, Source, open_source

if TYPE_CHECKING:
    from ulna.ir.graph import Graph


def read(source: Location) -> Graph:
    """The layers of a model, as its file has them. `source` is as for `load`."""
    return open_source(source).read()


def write(
    graph: Graph,
    path: str | os.PathLike[str],
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    **options: Any,
) -> dict[str, list[str]]:
    """Save `graph` in the format that the suffix of `path` names, with that format's `options`.

    Dynamic inputs get `input_shapes`, or else the shapes that the graph's own file suggests.
    Returns what the file needs of its reader: for TOSA, the `profiles` and `extensions`.
    """
    from ulna import formats
    from ulna.ir.graph import checked_graph
    from ulna.runtime.selection import select

    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a path to write to, but got a {type(path).__name__}")
    given = Settings.parse({"input_shapes": input_shapes}).input_shapes
    shapes = {**checked_graph(graph).default_shapes, **given}
    fixed = select(graph, Settings.parse({"input_shapes": shapes}))
    return formats.write(fixed, Path(path), **options)


def compile(graph: Graph, **options: Any) -> Model:
    """A model that runs `graph`. The options are those of `load`."""
    from ulna.ir.graph import checked_graph

    return _model(GraphSource(checked_graph(graph)), Settings.parse(options))


def _model(source: Source, settings: Settings) -> Model:
    try:
        return Model(Engine(source, settings))
    except MemoryError as error:
        raise out_of_memory(error) from None


def load(source: Location, **options: Any) -> Model:
    """Read a model and compile it, or find it compiled in the cache.

    `source` is a path, `hf://...`, bytes, or an `onnx.ModelProto`.

    Options:
        backends: names in order of preference; ("cpu", "reference") by default.
        threads: the most that one run may use; by default, the cores that this process may.
        rounding: "nearest", or "reference" for the bits of LiteRT's reference kernels.
        precision: "float32", "bfloat16" or "float16".
        isa: the instruction set; by default, the best of this CPU.
        signature: which of a TFLite file's signatures to run; by default, its first subgraph.
        input_shapes: shapes by name, to fix dynamic inputs.
        outputs: the names of any tensors, to have in place of the model's outputs.
        backend_options: a dict of options for each backend's name.
        cache_dir: where compiled code is kept, or False for nowhere.
        dump_dir: where to write the graph after each pass, and the generated code.
        allocator: an object with `allocate` and `free`, which gives the working memory.
        rewrite_limit, verify_passes: stop the optional rewrites early; check each pass's result.
    """
    settings = Settings.parse(options)
    return _model(open_source(source), settings)
