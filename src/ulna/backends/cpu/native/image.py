"""Linking an ELF object into position-independent bytes, and mapping those to run."""

from __future__ import annotations

import ctypes
import mmap
import struct
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ulna.backends.cpu.isa.base import Architecture

_SYMBOL_TABLE, _RELOCATIONS, _ALLOCATED = 2, 4, 2


class Image(NamedTuple):
    """`imports` says where each C library function's address must be written."""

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


def link(elf: bytes, architecture: Architecture) -> Image:
    (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    sections = [
        _Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * n)) for n in range(count)
    ]
    code = bytearray()

    def contents(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    def append(data: bytes, alignment: int) -> int:
        code.extend(bytes(-len(code) % max(alignment, 1)) + data)
        return len(code) - len(data)

    starts = {
        n: append(contents(s), s.alignment) for n, s in enumerate(sections) if s.flags & _ALLOCATED
    }
    symbols = next(section for section in sections if section.kind == _SYMBOL_TABLE)
    names = contents(sections[symbols.link])
    addresses, exports, imports = [], {}, {}
    for at, _, _, section, value, _ in struct.iter_unpack("<IBBHQQ", contents(symbols)):
        name = names[at : names.index(0, at)].decode()
        if section == 0 and name:
            addresses.append(append(architecture.stub + bytes(8), 16))
            imports[name] = len(code) - 8
        else:
            addresses.append(starts.get(section, 0) + value)
            if name.isidentifier():
                exports[name] = addresses[-1]
    for patches in (s for s in sections if s.kind == _RELOCATIONS and s.info in starts):
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", contents(patches)):
            place = starts[patches.info] + offset
            (word,) = struct.unpack_from("<I", code, place)
            word = architecture.relocations[kind](word, addresses[symbol] + addend, place)
            struct.pack_into("<I", code, place, word & 0xFFFFFFFF)
    return Image(bytes(code), exports, imports)


# Python itself is linked with the C and maths libraries, so their functions are in the process.
libc = ctypes.CDLL(None, use_errno=True)


class Code:
    """An image in executable memory, for as long as this object lives. It is never writable."""

    def __init__(self, image: Image) -> None:
        self._exports = image.exports
        self._memory = mmap.mmap(-1, len(image.code), mmap.MAP_PRIVATE)
        self._memory.write(image.code)
        for name, place in image.imports.items():
            function = ctypes.cast(libc[name], ctypes.c_void_p)
            struct.pack_into("<Q", self._memory, place, function.value)
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        span = ctypes.c_void_p(self._start), ctypes.c_size_t(len(image.code))
        if libc.mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "the system does not let Ulna run generated code")

    def address(self, name: str) -> int:
        return self._start + self._exports[name]
