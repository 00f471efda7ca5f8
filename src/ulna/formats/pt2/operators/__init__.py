"""Translations of ATen operators, one module for each family. A new module is found by itself."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from ulna.formats.pt2.registry import REGISTERED, Translation


@cache
def translations() -> dict[str, Translation]:
    """Import every module of this package, and return the table that they fill."""
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return REGISTERED
