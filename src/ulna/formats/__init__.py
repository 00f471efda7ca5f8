"""Model files. Each format is a package with `recognizes(data)` and a `FormatImporter`."""

from __future__ import annotations

import importlib
import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulna.errors import InputError, ModelError
from ulna.files import replacing
from ulna.formats.sniffing import describe_unknown_file

if TYPE_CHECKING:
    from ulna.ir.graph import Graph
    from ulna.ir.importer import Importer

# The formats in the order in which they are tried. Those with a file identifier come first.
FORMATS: tuple[str, ...] = ("tflite", "tosa", "armnn", "onnx")
# These also have `write(graph, **options)`, which returns the file's bytes and the features that a
# consumer of it needs. A format's name is its file suffix.
WRITABLE: tuple[str, ...] = ("armnn", "tosa")


def importer_for(data: bytes, path: Path | None = None, **fields: Any) -> Importer:
    """The importer for a file's `data`. `path` is where the file was, for data stored beside it."""
    for name in FORMATS:
        module = importlib.import_module(f"{__name__}.{name}")
        if module.recognizes(data):
            importer: Importer = module.FormatImporter(data, path, **fields)
            return importer
    raise ModelError(describe_unknown_file(data))


def write(graph: Graph, path: Path, **options: Any) -> dict[str, list[str]]:
    """Save `graph` in the format that the suffix names. A failure leaves any old file intact."""
    name = path.suffix.lower().removeprefix(".")
    if name not in WRITABLE:
        suffixes = ", ".join(f".{known}" for known in WRITABLE)
        raise InputError(f"expected a file name that ends in {suffixes}; got {path.name!r}")
    writer = importlib.import_module(f"{__name__}.{name}").write
    known = list(inspect.signature(writer).parameters)[1:]
    if unknown := [option for option in options if option not in known]:
        raise InputError(f"a .{name} file has the options {known}, not {unknown}")
    data, needs = writer(graph, **options)
    with replacing(path) as file:
        file.write(data)
    return dict(needs)
