"""Where a model's graph comes from. A file is read again when needed, and not kept in memory."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import stat
import weakref
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from ulna.errors import InputError
from ulna.runtime.cache import Cache
from ulna.runtime.identity import content_digest, stamp

if TYPE_CHECKING:
    from ulna.ir.graph import Graph
    from ulna.ir.importer import Importer

Location: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | Source"

# A smaller file is kept in memory; a larger one is kept open.
_LARGEST_KEPT = 256 << 10
# One read gives less than 2 GiB.
_CHUNK = 1 << 30


class Source(ABC):
    path: Path | None = None
    can_be_read_again = True

    @abstractmethod
    def read(self) -> Graph: ...

    def content(self) -> bytes:
        """The bytes of the model's file."""
        raise InputError("the model was not loaded from a file")

    def digest(self, cache: Cache) -> str | None:
        """What identifies the content, if anything does."""
        return None


class GraphSource(Source):
    can_be_read_again = False

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def read(self) -> Graph:
        return self._graph


class BytesSource(Source):
    def __init__(self, data: bytes, path: Path | None = None) -> None:
        self._data, self.path = data, path

    def content(self) -> bytes:
        return self._data

    def read(self) -> Graph:
        from ulna import formats

        return formats.importer_for(self._data, self.path).build()

    def digest(self, cache: Cache) -> str:
        return hashlib.sha256(self._data).hexdigest()


class FileSource(Source):
    """The file stays open, so the model outlives its deletion or its replacement by another."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._status = os.fstat(self._file.fileno())

    def read(self) -> Graph:
        return BytesSource(self.content(), self.path).read()

    def digest(self, cache: Cache) -> str:
        return content_digest(
            self._status, lambda: BytesSource(self.content()).digest(cache), cache
        )

    def content(self) -> bytes:
        # Unlike `read`, `pread` has no position for threads or forked processes to fight over.
        descriptor, size = self._file.fileno(), self._status.st_size
        data = b"".join(
            os.pread(descriptor, min(_CHUNK, size - at), at) for at in range(0, size, _CHUNK)
        )
        if stamp(os.fstat(descriptor)) != stamp(self._status):
            raise InputError(f"{self.path} has changed since it was loaded; load it again")
        return data


class ApartSource(Source):
    """An ONNX model, read so that no two of its inputs' axes need be of one size."""

    def __init__(self, source: Source) -> None:
        self._source, self.path = source, source.path
        self.can_be_read_again = source.can_be_read_again

    def read(self) -> Graph:
        importer = cast("Importer", self._source.read().importer)
        return dataclasses.replace(importer, unshared_dims=True).build()

    def digest(self, cache: Cache) -> str | None:
        digest = self._source.digest(cache)
        return digest and f"{digest} apart"


def open_source(location: Location) -> Source:
    if isinstance(location, Source):
        return location
    if hasattr(location, "SerializeToString"):
        return BytesSource(_serialized(location))
    if isinstance(location, bytes | bytearray | memoryview):
        return BytesSource(bytes(location))
    if not isinstance(location, str | os.PathLike):
        raise InputError(f"expected a model's path or bytes, but got a {type(location).__name__}")
    path = local_path(location)
    try:
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and status.st_size > _LARGEST_KEPT:
            return FileSource(path)
        return BytesSource(path.read_bytes(), path)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"cannot read the model {os.fspath(location)!r}: {reason}") from None


def _serialized(message: Any) -> bytes:
    """The bytes of an `onnx.ModelProto`."""
    if (kind := type(message).__name__) != "ModelProto":
        raise InputError(f"expected a whole model, an onnx.ModelProto, but got a {kind}")
    if message.ByteSize() >= 1 << 31:
        raise InputError("a ModelProto of 2 GB must be saved with external data, and then loaded")
    return bytes(message.SerializeToString())


def local_path(location: str | os.PathLike[str]) -> Path:
    """The file at `location`, which is downloaded first if it is `hf://owner/repo/file`."""
    # `Path` turns the two slashes into one.
    if not os.fspath(location).startswith("hf:/"):
        return Path(location).absolute()
    from ulna.runtime.hub import download

    return download(os.fspath(location))
