"""TOSA 1.0 files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ulna.flatbuffers import has_identifier

if TYPE_CHECKING:
    from ulna.ir.graph import Graph


def recognizes(data: bytes) -> bool:
    return has_identifier(data, b"TOSA")


def read(data: bytes, path: Path | None = None) -> Graph:
    from ulna.formats.tosa.reader import read_graph

    return read_graph(data)


def write(graph: Graph) -> tuple[bytes, dict[str, list[str]]]:
    from ulna.formats.tosa.writer import write_graph

    return write_graph(graph)
