"""Model files. Each format is a package with `recognizes(data)` and `read(data, path)`."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from ulna.errors import ModelError

if TYPE_CHECKING:
    from ulna.ir.graph import Graph

# In the order in which they are tried: those with an identifier come first.
FORMATS: tuple[str, ...] = ("tflite", "onnx")


def read(data: bytes, path: Path | None = None) -> Graph:
    """The graph in a file's `data`. `path` is where the file was, for data stored beside it."""
    for name in FORMATS:
        module = importlib.import_module(f"{__name__}.{name}")
        if module.recognizes(data):
            graph: Graph = module.read(data, path)
            return graph
    raise ModelError("the file is not a model in a format that Ulna reads")
