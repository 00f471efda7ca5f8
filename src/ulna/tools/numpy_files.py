"""Reading and writing .npy and .npz files, whose names may come from an untrusted model."""

from __future__ import annotations

import re
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ulna.errors import InputError
from ulna.files import replacing
from ulna.ir.types import Array

ARRAY_SUFFIXES = (".npy", ".npz")
MAX_NAME_BYTES = 100
_READ_ERRORS = (
    ValueError,
    EOFError,
    MemoryError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """The array in a .npy file, or those in a .npz file by name. Nothing is unpickled."""
    try:
        with path.open("rb") as file:
            found = np.load(file)
            if isinstance(found, np.ndarray):
                return found
            return {name: np.asarray(found[name]) for name in found.files}
    except _READ_ERRORS:
        raise InputError(f"{path} is damaged, or is not a NumPy file of numbers") from None


def as_storable(array: Array) -> Array:
    """`array`, as float32 if it is bfloat16 or another dtype that .npy files cannot describe."""
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array


def write_npy(path: Path, array: Array) -> None:
    with replacing(path) as file:
        np.save(file, as_storable(array))


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # `np.savez` takes names as keywords, so it would misread an output called "file".
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, as_storable(array))


def as_file_name(text: str) -> str:
    """`text`, shortened, with `_` for characters that are special to a file system or shell."""
    kept = re.sub(r"[^\w.-]+", "_", text).strip("._-")
    return kept.encode()[:MAX_NAME_BYTES].decode(errors="ignore") or "_"
