"""ONNX files."""

from __future__ import annotations

from pathlib import Path

from ulna.ir.graph import Graph


def recognizes(data: bytes) -> bool:
    """The format has no identifier, but writers put first the IR version, which is field 1."""
    return len(data) > 2 and data[0] == 0x08


def read(data: bytes, path: Path | None = None) -> Graph:
    from ulna.formats.onnx.reader import read_model

    return read_model(data, path)
