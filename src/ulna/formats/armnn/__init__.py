"""Arm NN's own format, `.armnn`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ulna.errors import ModelError
from ulna.files import write_parts
from ulna.flatbuffers import decode, encode, has_identifier
from ulna.ir.importer import Importer

if TYPE_CHECKING:
    from pathlib import Path

    from ulna.ir.graph import Graph

IDENTIFIER = b"ARMN"
# A FlatBuffers writer puts the root table right after the header and the root's vtable.
_LATEST_ROOT = 64


def recognizes(data: bytes) -> bool:
    """Whether `data` is a `.armnn` file.

    Arm NN does not write the file identifier, so the fields of the root table are checked too.
    """
    if has_identifier(data, IDENTIFIER):
        return True
    if int.from_bytes(data[:4], "little") > _LATEST_ROOT:
        return False
    from ulna.formats.armnn.schema import Network

    try:
        root = decode(Network, data)
        return bool(root.output_ids) and root.has("layers") and root.has("input_ids")
    except ModelError:
        return False


class FormatImporter(Importer):
    def translate(self) -> Graph:
        from ulna.formats.armnn.reader import to_graph
        from ulna.formats.armnn.schema import Network

        return to_graph(decode(Network, self.data))


def write(graph: Graph, path: Path, release: str | float = "latest") -> dict[str, list[str]]:
    """Save `graph`. With `release="20.08"`, the file uses only what that release can read."""
    from ulna.formats.armnn.writer import to_network

    write_parts(path, [encode(to_network(graph, str(release)), IDENTIFIER)])
    return {}
