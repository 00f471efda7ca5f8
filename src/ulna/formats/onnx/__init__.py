"""ONNX files. The modules are imported on first use, so that sniffing a file stays cheap."""

from __future__ import annotations

from pathlib import Path

from ulna.ir.graph import Graph
from ulna.ir.importer import Importer


def recognizes(data: bytes) -> bool:
    """ONNX has no magic number, but exporters write the IR version, field 1, first."""
    return len(data) > 2 and data[0] == 0x08 and data[2] != 0


class FormatImporter(Importer):
    dim_names_are_hints = True

    def translate(self) -> Graph:
        from ulna.formats.onnx.reader import read_model

        return read_model(self)


def external_files(data: bytes) -> list[str]:
    """The external data files that a model names, as paths relative to its folder."""
    from ulna.formats.onnx.messages import ModelProto
    from ulna.formats.onnx.structure import stored_tensors

    entries = (e for tensor in stored_tensors(ModelProto.parse(data)) for e in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def write(graph: Graph, path: Path, external_data: bool | str = False) -> dict[str, list[str]]:
    """Save `graph`. Its weights go in a second file with `external_data`, or if they pass 2 GB."""
    from ulna.formats.onnx.writer import write_model

    return write_model(graph, path, external_data)
