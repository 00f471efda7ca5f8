"""Sizes that are refused before anything is compiled or allocated for them."""

from __future__ import annotations

import math
import os
import sys

from ulna.errors import UnsupportedError
from ulna.ir.types import TensorType

# A tensor that is fused away takes no memory, but its indices must still fit in 64 bits.
LARGEST_TENSOR = 1 << 48


def check_tensor(type: TensorType) -> None:
    if isinstance(size := type.nbytes, int) and size > LARGEST_TENSOR:
        raise UnsupportedError(f"{type} has {size} bytes, and the limit is {LARGEST_TENSOR}")
    check_array(tuple(size for size in type.shape if isinstance(size, int)))


def check_array(shape: tuple[int, ...]) -> None:
    """NumPy refuses these even when another axis is empty."""
    if math.prod(filter(None, shape)) > LARGEST_TENSOR:
        raise UnsupportedError(f"{list(shape)} is past the limit of {LARGEST_TENSOR} elements")


def out_of_memory(error: MemoryError) -> UnsupportedError:
    return UnsupportedError(f"there is not enough memory for the model. {error}".strip())


def check_memory(needed: int) -> None:
    if needed > (limit := int(os.environ.get("ULNA_MEMORY_BYTES") or _physical_memory())):
        raise UnsupportedError(
            f"a run needs {needed} bytes of memory, and the limit is {limit} (ULNA_MEMORY_BYTES)"
        )


def _physical_memory() -> int:
    if not hasattr(os, "sysconf"):
        return sys.maxsize
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
