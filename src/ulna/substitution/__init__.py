"""Making other engines' module names give Ulna's fronts. No front is imported before it is used."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.metadata import Distribution

FRONTS = {
    "ai_edge_litert": "ulna.litert",
    "onnxruntime": "ulna.onnxruntime",
    "pyarmnn": "ulna.pyarmnn",
    "tflite_runtime": "ulna.litert",
}


def _our_name(name: str) -> str | None:
    package, dot, rest = name.partition(".")
    return FRONTS[package] + dot + rest if package in FRONTS else None


class _Importer:
    """Gives the front's own modules, so that each class is the same under both of its names."""

    stands_in_for = tuple(FRONTS)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        ours = _our_name(name)
        found = importlib.util.find_spec(ours) if ours else None
        if found is None:
            return None
        spec = ModuleSpec(name, self, origin=found.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = found.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_our_name(module.__name__) or "")

    def find_distributions(self, context: Any) -> Iterator[Distribution]:
        """Libraries ask for an engine's version by its package's name, to see if it is there."""
        name = (context.name or "").lower().replace("-", "_")
        if name in FRONTS:
            from ulna.substitution.distribution import FrontDistribution

            yield FrontDistribution(name, importlib.import_module(FRONTS[name]).__version__)


def stand_in() -> None:
    """Make this process's imports of LiteRT, ONNX Runtime and PyArmNN give Ulna's fronts.

    Call it first: a module that has already imported one of them keeps what it got.
    """
    # Under `ulna exec` the importer comes from another copy of this module.
    if any(hasattr(finder, "stands_in_for") for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Importer())
    imported = [name for name in list(sys.modules) if _our_name(name)]
    for name in imported:
        del sys.modules[name]
    if engines := [name for name in imported if name in FRONTS]:
        import logging

        logging.getLogger("ulna").warning("modules that have imported %s keep them", engines)


def standing_in(environment: Mapping[str, str]) -> dict[str, str]:
    """`environment`, changed so that every Python started in it begins with `stand_in`."""
    from pathlib import Path

    paths = [str(Path(__file__).resolve().with_name("startup")), environment.get("PYTHONPATH")]
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
