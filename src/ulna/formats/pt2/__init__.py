"""The reader of PyTorch's `.pt2` archives. It does not need PyTorch, and evaluates no Python.

`archive` opens the ZIP file, `program` parses the graph in it, and `reader` translates that with
the functions in `operators`. A graph that lives in PyTorch takes the same way: `from_torch`, the
one module that imports torch, writes it as an archive in memory.
"""

from __future__ import annotations

from ulna.ir.graph import Graph
from ulna.ir.importer import Importer


def recognizes(data: bytes) -> bool:
    if data[:4] != b"PK\x03\x04":
        return False
    from ulna.formats.pt2.archive import is_pt2

    return is_pt2(data)


class FormatImporter(Importer):
    def translate(self) -> Graph:
        from ulna.formats.pt2.reader import read_archive

        return read_archive(self.data)
