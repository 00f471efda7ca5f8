"""Model files. Each format is a package with `recognizes(data)` and a `FormatImporter`."""

from __future__ import annotations

import importlib
import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulna.errors import InputError, ModelError
from ulna.formats.sniffing import describe_unknown_file
from ulna.logs import log

if TYPE_CHECKING:
    from collections.abc import Mapping

    from ulna.ir.graph import Graph
    from ulna.ir.importer import Importer

# The formats in the order in which they are tried. Those with a file identifier come first.
FORMATS: tuple[str, ...] = ("tflite", "tosa", "armnn", "pt2", "onnx")
# These also have `write(graph, path, **options)`, which returns what a user of the file must know.
# A format's name is its file suffix.
WRITABLE: tuple[str, ...] = ("tflite", "onnx", "tosa", "armnn")
# Their files can have dynamic dimensions.
DYNAMIC: tuple[str, ...] = ("tflite", "onnx")


def importer_for(data: bytes, path: Path | None = None, **fields: Any) -> Importer:
    """The importer for a file's `data`. `path` is where the file was, for data stored beside it."""
    for name in FORMATS:
        module = importlib.import_module(f"{__name__}.{name}")
        if module.recognizes(data):
            importer: Importer = module.FormatImporter(data, path, **fields)
            return importer
    raise ModelError(describe_unknown_file(data))


def written_format(path: Path) -> str:
    """The name of the format that the suffix of `path` chooses."""
    name = path.suffix.lower().removeprefix(".")
    if name not in WRITABLE:
        suffixes = ", ".join(f".{known}" for known in WRITABLE)
        raise InputError(f"expected a file name that ends in {suffixes}; got {path.name!r}")
    return name


def write(
    graph: Graph,
    path: Path,
    channels_last: bool = False,
    ends: str = "keep",
    state: str = "keep",
    constants: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, list[str]]:
    """Save `graph` in the format that the suffix names. A failure leaves any old file intact."""
    from ulna.formats.writing.constants import with_constants
    from ulna.formats.writing.ends import with_ends

    name = written_format(path)
    writer = importlib.import_module(f"{__name__}.{name}").write
    parameters = list(inspect.signature(writer).parameters.values())[2:]
    known = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if unknown := [option for option in options if option not in known]:
        raise InputError(f"a .{name} file has the options {known}, not {unknown}")
    others = _other_signatures(graph, can_write=name == "tflite")
    graph, changes = with_ends(with_constants(graph, constants or {}), channels_last, ends, state)
    others = [with_ends(other, channels_last, ends, state)[0] for other in others]
    return {**writer(graph, path, *others, **options), **changes}


def _other_signatures(graph: Graph, can_write: bool) -> list[Graph]:
    """The graphs of the other entry points of the file that `graph` came from, unless it chose."""
    from ulna.ir.importer import Importer, is_as_built

    importer = graph.importer
    if not isinstance(importer, Importer) or importer.signature is not None:
        return []
    signatures = graph.metadata.get("signatures", {})
    keys = [key for key, signature in signatures.items() if signature["subgraph"] != 0]
    if can_write and is_as_built(graph) and not importer.shapes:
        return [importer.build(signature=key) for key in keys]
    if keys:
        log(__name__).warning("the signatures %s are not written; choose one to write it", keys)
    return []
