"""ONNX files."""

from __future__ import annotations

from pathlib import Path

from ulna.ir.graph import Graph


def recognizes(data: bytes) -> bool:
    """The format has no identifier, but writers put first the IR version, which is field 1."""
    return len(data) > 2 and data[0] == 0x08 and data[2] != 0


def read(data: bytes, path: Path | None = None) -> Graph:
    from ulna.formats.onnx.reader import read_model

    return read_model(data, path)


def external_files(data: bytes) -> list[str]:
    """The files, named from the model's folder, that hold its tensors."""
    from ulna.formats.onnx.messages import ModelProto
    from ulna.formats.onnx.structure import stored_tensors

    entries = (e for tensor in stored_tensors(ModelProto.parse(data)) for e in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})
