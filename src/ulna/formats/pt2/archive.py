"""The ZIP container of a `.pt2` file: JSON for the graph, and raw bytes for each storage."""

from __future__ import annotations

import io
import json
import struct
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

from ulna.errors import ModelError, UnsupportedError
from ulna.limits import DESCRIPTION_BYTES, spend_memory

_MARKER = "archive_format"
# A member's local header ends with the lengths of its name and its extra field.
_LOCAL_HEADER = struct.Struct("<26xHH")
_ALIGNMENT = 64
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, RuntimeError)


def is_pt2(data: bytes) -> bool:
    try:
        names = zipfile.ZipFile(io.BytesIO(data)).namelist()
    except _ZIP_ERRORS:
        return False
    return any(name.rpartition("/")[2] == _MARKER for name in names)


class Archive:
    """The members of a file for which `is_pt2` holds, by their paths below its top folder."""

    def __init__(self, data: bytes) -> None:
        self._data, self._zip = memoryview(data), zipfile.ZipFile(io.BytesIO(data))
        listed = self._zip.infolist()
        marker = next(x.filename for x in listed if x.filename.rpartition("/")[2] == _MARKER)
        self.members = {x.filename.removeprefix(marker.removesuffix(_MARKER)): x for x in listed}
        self._contents: dict[str, memoryview] = {}
        if "byteorder" in self.members and bytes(self.read("byteorder")) != b"little":
            raise UnsupportedError("the archive was saved on a big-endian machine")

    def read(self, name: str) -> memoryview:
        if name not in self.members:
            raise ModelError(f"the archive lacks {name!r}")
        try:
            if name not in self._contents:
                self._contents[name] = self._extract(self.members[name])
        except _ZIP_ERRORS as error:
            raise ModelError(f"{name!r} in the archive is damaged: {error}") from None
        return self._contents[name]

    def _extract(self, member: zipfile.ZipInfo) -> memoryview:
        if member.compress_type == zipfile.ZIP_DEFLATED:
            spend_memory(member.file_size)
            with self._zip.open(member) as stream:
                return memoryview(stream.read(member.file_size))
        if member.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedError("the archive is compressed by a method other than deflate")
        # `ZipFile.read` would copy the weights.
        lengths = _LOCAL_HEADER.unpack_from(self._data, member.header_offset)
        start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        content = self._data[start : start + member.file_size]
        # PyTorch can be told to leave the checksums zero.
        if len(content) != member.file_size or (member.CRC and zlib.crc32(content) != member.CRC):
            raise ValueError("its length or its checksum is wrong")
        return content

    def json(self, name: str) -> Any:
        if name in self.members:
            DESCRIPTION_BYTES.check(self.members[name].file_size, f"{name!r} has")
        try:
            return json.loads(bytes(self.read(name)))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{name!r} in the archive is not JSON: {error}") from None


def pack(members: Mapping[str, bytes | memoryview]) -> bytes:
    """An archive of `members`, each aligned for any dtype. Equal members give equal bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in {_MARKER: b"pt2", **members}.items():
            member = zipfile.ZipInfo(f"archive/{name}")
            # The extra field has 20 bytes for ZIP64's sizes, and 4 before the padding.
            used = buffer.tell() + _LOCAL_HEADER.size + len(member.filename) + 24
            padding = -used % _ALIGNMENT
            member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as stream:
                stream.write(content)
    return buffer.getvalue()
