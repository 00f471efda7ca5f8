"""TOSA 1.0 files."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ulna.files import write_parts
from ulna.flatbuffers import has_identifier
from ulna.ir.importer import Importer

if TYPE_CHECKING:
    from pathlib import Path

    from ulna.ir.graph import Graph


def recognizes(data: bytes) -> bool:
    return has_identifier(data, b"TOSA")


class FormatImporter(Importer):
    def translate(self) -> Graph:
        from ulna.formats.tosa.reader import read_graph

        return read_graph(self.data)


def write(graph: Graph, path: Path) -> dict[str, list[str]]:
    from ulna.formats.tosa.writer import write_graph

    data, needs = write_graph(graph)
    write_parts(path, [data])
    return needs
