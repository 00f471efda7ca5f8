"""What compiled code depends on, as text for the keys of the cache."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from ulna.runtime.cache import Cache
from ulna.runtime.context import Context

# Below this size, hashing a file is as quick as looking its hash up.
_WORTH_REMEMBERING = 256 << 10
# File times are coarse: a file that changed this lately may change again and look the same.
_SETTLED_NANOSECONDS = 2 * 10**9


def stamp(status: os.stat_result) -> tuple[int, ...]:
    """What changes when a file is written to."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def content_digest(status: os.stat_result, compute: Callable[[], str], cache: Cache) -> str:
    """The hash of a file's content, which is computed once for as long as the file is unchanged."""
    settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS
    remembered = settled and status.st_size > _WORTH_REMEMBERING
    key = f"digest of {stamp(status)} {status.st_ctime_ns}" if remembered else None
    digest: str | None = cache.load(key)
    return digest or cache.store(key, compute())


def file_digest(path: Path, cache: Cache) -> str | None:
    try:
        with path.open("rb") as file:
            return content_digest(
                os.fstat(file.fileno()),
                lambda: hashlib.file_digest(file, "sha256").hexdigest(),
                cache,
            )
    except OSError:
        return None


def build_key(context: Context) -> str | None:
    """All but the model: the options, the backends and their source, and Ulna's own."""
    settings = context.settings
    options = settings.options
    # The text of other objects, such as arrays, need not tell all about them.
    given = (value for each in options.backend_options.values() for value in each.values())
    if not all(isinstance(value, bool | int | float | str | None) for value in given):
        return None
    backends = [
        (backend.name, backend.fingerprint, _source_digest(type(backend).__module__))
        for backend in context.backends
    ]
    versions = (sys.version, np.__version__, _source_digest(__name__))
    chosen = (settings.signature, settings.input_shapes, settings.outputs)
    return repr((vars(options) | {"cache_dir": None}, chosen, backends, versions))


def _source_digest(module: str) -> str:
    return _package_digest(module.partition(".")[0])


@functools.cache
def _package_digest(name: str) -> str:
    """Sizes and times stand for the source, as they do for Python's own bytecode."""
    package = sys.modules.get(name)
    if folders := getattr(package, "__path__", None):
        stamps = sorted(each for folder in folders for each in _stamps(folder))
    else:
        path = Path(getattr(package, "__file__", None) or "")
        stamps = []
        with suppress(OSError):
            stamps = [(str(path), *stamp(path.stat())[2:])] if path.name else []
    return hashlib.sha256(ascii(stamps).encode()).hexdigest()


def _stamps(folder: str) -> Iterator[tuple[object, ...]]:
    for entry in os.scandir(folder):
        if entry.name.endswith(".py"):
            try:
                status = entry.stat()
            except OSError:
                continue
            yield entry.path, status.st_size, status.st_mtime_ns
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _stamps(entry.path)


# Taken now, so that an upgrade under a running process cannot give old code the new files' key.
_source_digest(__name__)
