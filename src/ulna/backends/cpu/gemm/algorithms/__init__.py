"""The GEMM algorithms. A module that is added here is found, and competes, with no other change."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from functools import cache

from ulna.backends.cpu.gemm.algorithm import GemmAlgorithm


@cache
def all_algorithms() -> tuple[type[GemmAlgorithm], ...]:
    """Each algorithm that a module of this package defines, in the order of the modules' names."""
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return tuple(
        kind
        for name in names
        for _, kind in inspect.getmembers(importlib.import_module(name), inspect.isclass)
        if kind.__module__ == name and issubclass(kind, GemmAlgorithm)
    )
