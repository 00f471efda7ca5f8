"""ONNX files."""

from __future__ import annotations

from ulna.ir.graph import Graph
from ulna.ir.importer import Importer


def recognizes(data: bytes) -> bool:
    """The format has no identifier, but writers put first the IR version, which is field 1."""
    return len(data) > 2 and data[0] == 0x08 and data[2] != 0


class FormatImporter(Importer):
    dim_names_are_hints = True

    def translate(self) -> Graph:
        from ulna.formats.onnx.reader import read_model

        return read_model(self)


def external_files(data: bytes) -> list[str]:
    """The files, named from the model's folder, that hold its tensors."""
    from ulna.formats.onnx.messages import ModelProto
    from ulna.formats.onnx.structure import stored_tensors

    entries = (e for tensor in stored_tensors(ModelProto.parse(data)) for e in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})
