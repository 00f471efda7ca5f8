"""An import hook that replaces other engines' Python packages with Ulna's fronts.

A front is Ulna's implementation of another engine's API. None is imported before it is used.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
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
# The front has a few of this package's helpers, for use when the engine is not installed.
_PREFER_INSTALLED = "onnxruntime.transformers"
# ONNX Runtime's weight quantizers import their packing functions, `quantize_*`, from its extension.
_ORT_EXTENSION = "onnxruntime.capi.onnxruntime_pybind11_state"
_ORT_EXTENSION_ALIASES = (_ORT_EXTENSION, "onnxruntime.capi._pybind_state")


def _front_name(name: str) -> str | None:
    package, dot, rest = name.partition(".")
    return FRONTS[package] + dot + rest if package in FRONTS else None


def _front_spec(name: str) -> ModuleSpec | None:
    """The front's module that replaces the engine's module `name`, if there is one."""
    front_name = _front_name(name)
    if front_name is None:
        return None
    if f"{name}.".startswith(f"{_PREFER_INSTALLED}.") and _installed_spec(_PREFER_INSTALLED):
        return None
    parent = name.rpartition(".")[0]
    if parent and not getattr(_front_spec(parent), "submodule_search_locations", None):
        return None
    return importlib.util.find_spec(front_name)


def _installed_spec(name: str) -> ModuleSpec | None:
    """The installed engine's own module `name`, found without running any of the engine's code."""
    parent = name.rpartition(".")[0]
    if not parent:
        return PathFinder.find_spec(name)
    folders = getattr(_installed_spec(parent), "submodule_search_locations", None)
    return PathFinder.find_spec(name, folders) if folders else None


@cache
def _installed_ort_extension() -> ModuleType | None:
    spec = _installed_spec(_ORT_EXTENSION)
    if spec is None or spec.loader is None:
        return None
    front = importlib.import_module(_ORT_EXTENSION)
    try:
        spec.loader.exec_module(extension := importlib.util.module_from_spec(spec))
    finally:
        # An extension may enter itself in `sys.modules` as it loads.
        sys.modules[_ORT_EXTENSION] = front
    return extension


def _installed_attribute(module_name: str, attribute: str) -> Any:
    """The `__getattr__` of a front's module: what only the installed engine has."""
    if module_name in _ORT_EXTENSION_ALIASES and attribute.startswith("quantize_"):
        return getattr(_installed_ort_extension(), attribute)
    # `from onnxruntime import quantization` would look for `ulna.onnxruntime.quantization`.
    if not attribute.startswith("__") and _installed_spec(f"{module_name}.{attribute}"):
        return importlib.import_module(f"{module_name}.{attribute}")
    raise AttributeError(f"module {module_name!r} has no attribute {attribute!r} on Ulna")


class _Importer:
    """Imports a front's module under the engine's name; both names give the same module object.

    A module that the front lacks comes from the installed engine. The engine's tools, written in
    Python, then work as usual, and the models that they run are run by the front.
    """

    stands_in_for = tuple(FRONTS)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if _front_name(name) is None:
            return None
        front, installed = _front_spec(name), _installed_spec(name)
        if front is None:
            return installed
        spec = ModuleSpec(name, self, origin=front.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = (installed or front).submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = front = importlib.import_module(_front_name(name) or "")
        if installed := _installed_spec(name):
            vars(front)["__getattr__"] = partial(_installed_attribute, name)
            # Native libraries, such as onnxruntime-genai, ask `find_spec` for the folder that has
            # the engine's shared library. Imports search `__path__`, which is still the front's.
            if front.__spec__ is not None:
                front.__spec__.submodule_search_locations = installed.submodule_search_locations

    def find_distributions(self, context: Any) -> Iterator[Distribution]:
        """Libraries test whether an engine is installed by asking for its package's version."""
        name = (context.name or "").lower().replace("-", "_")
        if name in FRONTS:
            from ulna.substitution.distribution import FrontDistribution

            yield FrontDistribution(name, importlib.import_module(FRONTS[name]).__version__)


def stand_in() -> None:
    """Make this process's imports of LiteRT, ONNX Runtime and PyArmNN give Ulna's fronts.

    Call it first: a module that has already imported one of these engines goes on using it.
    """
    # Not `isinstance`: `ulna exec` installs the hook from a second copy of this module.
    if any(hasattr(finder, "stands_in_for") for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Importer())
    imported = [name for name in list(sys.modules) if _front_name(name)]
    for name in imported:
        del sys.modules[name]
    if engines := [name for name in imported if name in FRONTS]:
        import logging

        logging.getLogger("ulna").warning(
            "modules that have already imported %s keep them in place of Ulna", engines
        )


def standing_in(environment: Mapping[str, str]) -> dict[str, str]:
    """A copy of `environment` in which every Python process calls `stand_in` as it starts."""
    from pathlib import Path

    paths = [str(Path(__file__).resolve().with_name("startup")), environment.get("PYTHONPATH")]
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
