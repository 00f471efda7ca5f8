"""The caller's memory, seen as NumPy arrays without a copy."""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ulna.errors import InputError
from ulna.ir.types import Array, as_dtype
from ulna.signals import reraise_from_handler
from ulna.system import SYSTEM

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

# NumPy's flags for C-contiguous and for aligned.
_PLAIN = 0x001 | 0x100


def is_plain(array: Array) -> bool:
    """Whether a workload can use `array` without a copy."""
    return array.flags.num & _PLAIN == _PLAIN and array.dtype.isnative


def as_plain(elements: ArrayLike) -> Array:
    array = np.asarray(elements)
    return array if is_plain(array) else np.array(array, array.dtype.newbyteorder("="), order="C")


def map_memory(memory: Any, shape: Sequence[int], dtype: DTypeLike, offset: int = 0) -> Array:
    """An array over `memory`, `offset` bytes in.

    `memory` has the buffer protocol, or is a `SharedMemory` or a file descriptor that can be
    mapped, such as a dma-buf or a memfd.
    """
    element, count = as_dtype(dtype), math.prod(shape)
    end = offset + count * element.itemsize
    try:
        is_descriptor = isinstance(memory, int)
        buffer = SYSTEM.map_descriptor(memory, end) if is_descriptor else _buffer_of(memory)
        return np.frombuffer(buffer, element, count, offset).reshape(shape)
    except (BufferError, OSError, TypeError, ValueError) as error:
        reraise_from_handler(error)
        raise InputError(
            f"expected memory of at least {end} bytes for {element}{list(shape)}, "
            f"but the {type(memory).__name__} cannot be used: {error}"
        ) from None


def raw_size(memory: Any) -> int | None:
    """The size of `memory` if it is raw bytes, with no dtype or shape; otherwise None."""
    buffer = _buffer_of(memory)
    if isinstance(buffer, memoryview):
        return buffer.nbytes if (buffer.format, buffer.strides) == ("B", (1,)) else None
    return len(buffer) if isinstance(buffer, bytes | bytearray | mmap.mmap) else None


def view_of(memory: Any) -> Array:
    """An array over any object that describes its own dtype and shape."""
    try:
        if hasattr(memory, "__dlpack__") and not isinstance(memory, np.ndarray):
            return np.from_dlpack(memory)
        return np.asarray(memory)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        reraise_from_handler(error)
        raise InputError(f"expected an array, but got a {type(memory).__name__}: {error}") from None


def _buffer_of(memory: Any) -> Any:
    # A `SharedMemory` is no buffer itself, but has one.
    return getattr(memory, "buf", memory)
