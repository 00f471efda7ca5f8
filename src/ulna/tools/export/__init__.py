"""Compiling a model to an object file and a C header, for programs that have no Python."""

from __future__ import annotations

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ulna.backends.cpu import CpuBackend, support
from ulna.backends.cpu.export import Target, export_graph
from ulna.errors import InputError, UnsupportedError
from ulna.files import replacing
from ulna.ir.dims import is_static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node
from ulna.ops.host import HostOp
from ulna.passes.pipeline import optimize
from ulna.runtime.compiling.contents import all_nodes
from ulna.runtime.compiling.partition import keeps_whole
from ulna.runtime.settings import Settings
from ulna.runtime.sources import Location
from ulna.tools.export.header import FIRST_WORDS, header
from ulna.tools.graphs import read_selected


class Export(NamedTuple):
    object: Path
    header: Path
    name: str
    target: str
    isa: str
    arena_bytes: int
    state_bytes: int
    weight_bytes: int


class _CrossCompiler(CpuBackend):
    """The cpu backend, for code that this process need not be able to run."""

    def declines(self, node: Node) -> str | None:
        return support.declines(node)


def export(
    model: Location,
    folder: Path,
    name: str | None = None,
    target: str | None = None,
    isa: str | None = None,
    **options: Any,
) -> Export:
    """Write `NAME.o` and `NAME.h`. `options` are those of `ulna.load`, such as `input_shapes`."""
    chosen = Target.named(target, isa)
    name = name or _name_of(model)
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(f"expected a name of letters, digits and _, as in C, but got {name!r}")
    object_path, header_path = folder / f"{name}.o", folder / f"{name}.h"
    # The name comes from the model's by default, so it may well be that of the user's own header.
    if header_path.is_file() and not header_path.read_bytes().startswith(FIRST_WORDS.encode()):
        raise InputError(f"{header_path} is not an earlier export's; choose another --name or -o")
    graph = read_selected(model, options)
    allows_float16 = Settings.parse(options).options.precision != "float32"
    exported = export_graph(_lowered(graph, options), chosen, name, allows_float16)
    text = header(graph, exported, chosen, name)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(object_path) as object_file, replacing(header_path) as header_file:
        object_file.write(exported.code)
        header_file.write(text.encode("ascii"))
    return Export(object_path, header_path, name, chosen.name, chosen.isa.name, *exported[1:])


def _name_of(model: Location) -> str:
    stem = Path(model).stem if isinstance(model, str | PathLike) else ""
    name = "_".join(re.findall("[A-Za-z0-9]+", stem))
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def _lowered(graph: Graph, options: Mapping[str, Any]) -> Graph:
    """`graph`, optimized for the cpu backend. It is an error if any layer needs Python to run."""
    if open := [f"{n!r} is {x.type}" for n, x in graph.inputs.items() if not is_static(x.shape)]:
        raise InputError(f"an export needs static shapes, but {', '.join(open)}: use --input-shape")
    settings = Settings.parse(options).options
    backend = _CrossCompiler(settings)
    graph = optimize(graph, settings, keeps_whole([backend]))
    refusals: dict[str, None] = {}
    for node in all_nodes(graph):
        is_host = isinstance(node.op, HostOp)
        if reason := "it needs Python at run time" if is_host else backend.declines(node):
            layers = [f"{layer.name!r} ({layer.operator})" for layer in node.origin]
            refusals |= dict.fromkeys(f"\n  {x}: {reason}" for x in layers or [node.op.name])
    if refusals:
        raise UnsupportedError(
            f"these layers cannot be exported; --tensor can end the model before them:"
            f"{''.join(refusals)}"
        )
    return graph
