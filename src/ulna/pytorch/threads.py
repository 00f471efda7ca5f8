"""Keeping PyTorch's idle threads off the cores that Ulna's are about to use."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, partial

import torch

_OMP_PAUSE_SOFT = 1


@cache
def openmp_dismisser() -> Callable[[], object]:
    """A function that ends the calling thread's OpenMP workers, if there are any.

    After each parallel operator they spin for milliseconds, waiting for the next. OpenMP starts
    them again when it needs them, and keeps its settings.
    """
    pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    return partial(pause, _OMP_PAUSE_SOFT) if pause else lambda: None
