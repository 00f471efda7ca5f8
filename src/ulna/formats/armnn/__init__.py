"""Arm NN's own format, `.armnn`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ulna.errors import InputError, ModelError
from ulna.flatbuffers import decode, encode, has_identifier
from ulna.ir.importer import Importer

if TYPE_CHECKING:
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


def write(
    graph: Graph, release: str | float = "latest", **unknown: object
) -> tuple[bytes, dict[str, list[str]]]:
    """Serialize `graph`. With `release="20.08"`, the file uses only what that release can read."""
    from ulna.formats.armnn.writer import to_network

    if unknown:
        raise InputError(f"a .armnn file has the option 'release', not {list(unknown)}")
    return encode(to_network(graph, str(release)), IDENTIFIER), {}
