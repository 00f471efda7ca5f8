"""TensorFlow Lite (LiteRT) files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ulna.flatbuffers import has_identifier

if TYPE_CHECKING:
    from ulna.ir.graph import Graph


def recognizes(data: bytes) -> bool:
    return has_identifier(data, b"TFL3")


def read(data: bytes, path: Path | None = None) -> Graph:
    from ulna.formats.tflite.reader import read_graph

    return read_graph(data, {})
