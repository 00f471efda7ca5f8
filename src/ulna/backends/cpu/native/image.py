"""Linking an ELF object into position-independent bytes, and mapping those to run."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ulna.system import SYSTEM

if TYPE_CHECKING:
    from ulna.backends.cpu.irbuilder.target import Architecture

_SYMBOL_TABLE, _RELOCATIONS, _ALLOCATED = 2, 4, 2


class Image(NamedTuple):
    """Linked code. `imports` gives the offset at which to write each C function's address."""

    code: bytes
    exports: dict[str, int]
    imports: dict[str, int]


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Object:
    """An ELF object whose sections have been appended to `code`."""

    def __init__(self, elf: bytes, code: bytearray) -> None:
        (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
        headers = struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])
        self._elf, self._sections = elf, [_Section(*header) for header in headers]
        self._starts = {
            number: _append(code, self._contents(section), section.alignment)
            for number, section in enumerate(self._sections)
            if section.flags & _ALLOCATED
        }
        table = next(section for section in self._sections if section.kind == _SYMBOL_TABLE)
        names = self._contents(self._sections[table.link])
        # Each symbol's name if other objects can see it, and its address if it is defined here.
        self.symbols: list[tuple[str | None, int | None]] = [
            (
                names[at : names.index(0, at)].decode() if kind >> 4 else None,
                self._starts[section] + value if section in self._starts else None,
            )
            for at, kind, _, section, value, _ in struct.iter_unpack(
                "<IBBHQQ", self._contents(table)
            )
        ]

    def _contents(self, section: _Section) -> bytes:
        return self._elf[section.offset : section.offset + section.size]

    def relocate(
        self, code: bytearray, defined: dict[str, int], architecture: Architecture
    ) -> None:
        addresses = [defined[name] if name else address or 0 for name, address in self.symbols]
        for patches in self._sections:
            if patches.kind == _RELOCATIONS and patches.info in self._starts:
                entries = struct.iter_unpack("<QIIq", self._contents(patches))
                for offset, kind, symbol, addend in entries:
                    patch_offset = self._starts[patches.info] + offset
                    (word,) = struct.unpack_from("<I", code, patch_offset)
                    word = architecture.relocations[kind](
                        word, addresses[symbol] + addend, patch_offset
                    )
                    struct.pack_into("<I", code, patch_offset, word & 0xFFFFFFFF)


def _append(code: bytearray, data: bytes, alignment: int) -> int:
    code.extend(bytes(-len(code) % max(alignment, 1)) + data)
    return len(code) - len(data)


def link(files: Sequence[bytes], architecture: Architecture) -> Image:
    code = bytearray()
    objects = [_Object(elf, code) for elf in files]
    symbols = [(name, address) for each in objects for name, address in each.symbols if name]
    defined = {name: address for name, address in symbols if address is not None}
    exports = {name: address for name, address in defined.items() if name.isidentifier()}
    imports = {}
    for name, _ in symbols:
        if name not in defined:
            defined[name] = _append(code, architecture.stub + bytes(8), 16)
            imports[name] = len(code) - 8
    for each in objects:
        each.relocate(code, defined, architecture)
    return Image(bytes(code), exports, imports)


class Code:
    """An image in executable memory, for as long as this object lives."""

    def __init__(self, image: Image) -> None:
        self._exports = image.exports
        code = bytearray(image.code)
        for name, patch_offset in image.imports.items():
            struct.pack_into("<Q", code, patch_offset, SYSTEM.c_function(name))
        # `_free` may own the mapping, and the interpreter drops its finalizers as it shuts down.
        self._start, self._free = SYSTEM.map_code(code)
        # The cycle collector would finalize `self` before a `__del__` that may still run the code,
        # but it does not track arrays. And at exit, a daemon thread may be running it.
        self._lifetime = np.empty(0)
        weakref.finalize(self._lifetime, self._free).atexit = False

    def address(self, name: str) -> int:
        return self._start + self._exports[name]
