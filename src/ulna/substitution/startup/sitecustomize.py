"""Python runs this as it starts, when `ulna exec` has put this folder on its path.

It does not import Ulna or NumPy: most processes never use an engine, and some set NumPy up first.
"""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_HERE = Path(__file__).resolve().parent


class _Lender:
    """A Python that has no Ulna is lent this one, and nothing that is installed beside it."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(_HERE.parents[2])]) if name == "ulna" else None


def _run(name: str, folders: list[str]) -> ModuleType | None:
    spec = PathFinder.find_spec(name, folders)
    if spec is None or spec.loader is None:
        return None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


sys.meta_path.append(_Lender)
vars(_run("substitution", [str(_HERE.parents[1])]))["stand_in"]()
# This file hides any other of its name, which must still run.
sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != _HERE]
sys.modules[__name__] = _run(__name__, sys.path) or sys.modules[__name__]
