"""TensorFlow Lite (LiteRT) files."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ulna.flatbuffers import has_identifier
from ulna.ir.importer import Importer

if TYPE_CHECKING:
    from pathlib import Path

    from ulna.ir.graph import Graph


def recognizes(data: bytes) -> bool:
    return has_identifier(data, b"TFL3")


class FormatImporter(Importer):
    def translate(self) -> Graph:
        from ulna.formats.tflite.reader import read_graph

        return read_graph(self.data, self.shapes, self.signature)

    def signatures(self) -> list[str]:
        from ulna.formats.tflite.file import File

        return [each.signature_key for each in File(self.data).model.signature_defs]


def write(graph: Graph, path: Path, *others: Graph) -> dict[str, list[str]]:
    """Save `graph`, with `others` as further signatures."""
    from ulna.formats.tflite.writer import write_model

    return write_model([graph, *others], path)
