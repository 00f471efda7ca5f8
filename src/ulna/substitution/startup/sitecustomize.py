"""Python runs this as it starts, when `ulna exec` has put this folder on its path.

It imports neither Ulna nor NumPy: most processes never use an engine, and some set environment
variables for NumPy before they import it.
"""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_HERE = Path(__file__).resolve().parent


class _UlnaFinder:
    """Lets a Python without Ulna import this copy, but no other package in the same folder."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(_HERE.parents[2])]) if name == "ulna" else None


def _execute_module(name: str, folders: list[str]) -> ModuleType | None:
    spec = PathFinder.find_spec(name, folders)
    if spec is None or spec.loader is None:
        return None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


sys.meta_path.append(_UlnaFinder)
vars(_execute_module("substitution", [str(_HERE.parents[1])]))["stand_in"]()
# This file shadows the environment's own `sitecustomize`, which must still run.
sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != _HERE]
sys.modules[__name__] = _execute_module(__name__, sys.path) or sys.modules[__name__]
