"""Backends by name: Ulna's own, other packages' entry points, and those registered in Python."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ulna.backends.interface import Backend, Capabilities
from ulna.errors import InputError, UnsupportedError
from ulna.logs import log

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from ulna.options import Options

ENTRY_POINT_GROUP = "ulna.backends"
DEFAULT_BACKENDS = ("cpu", "reference")
BUILT_IN = {
    "cpu": ("ulna.backends.cpu", "CpuBackend"),
    "gpu": ("ulna.backends.gpu", "GpuBackend"),
    "reference": ("ulna.backends.reference", "ReferenceBackend"),
    "tosa": ("ulna.backends.tosa", "TosaBackend"),
}
_registered: dict[str, type[Backend]] = {}


def register_backend(backend: type[Backend]) -> type[Backend]:
    """Make a backend class available under its `name`. It also serves as a decorator."""
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise InputError(f"expected a subclass of Backend, but got {backend!r}")
    if backend.name in BUILT_IN:
        raise InputError(f"the name {backend.name!r} belongs to one of Ulna's own backends")
    _registered[backend.name] = backend
    return backend


def available_backends() -> dict[str, Capabilities]:
    """Every backend that can be loaded, by name."""
    found = {}
    for name in _names():
        try:
            found[name] = backend_class(name).capabilities
        except UnsupportedError as error:
            log(__name__).warning("%s", error)
    return found


def backend_class(name: str) -> type[Backend]:
    if name in _registered:
        return _registered[name]
    if name not in BUILT_IN and name not in _entry_points():
        raise InputError(f"backends: expected names from {_names()}, but got {name!r}")
    try:
        if name in BUILT_IN:
            found = getattr(importlib.import_module(BUILT_IN[name][0]), BUILT_IN[name][1])
        else:
            found = _entry_points()[name].load()
    except (AttributeError, ImportError) as error:
        raise UnsupportedError(f"the backend {name!r} cannot be loaded: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Backend) and found.name == name):
        raise UnsupportedError(f"expected a Backend class named {name!r}, but got {found!r}")
    return found


def create_backends(names: tuple[str, ...], options: Options) -> list[Backend]:
    for name, given in options.backend_options.items():
        known = backend_class(name).default_options
        if unknown := [key for key in given if key not in known]:
            raise InputError(f"the backend {name!r} has the options {list(known)}, not {unknown}")
    return [backend_class(name)(options) for name in names]


def _names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *_registered, *_entry_points()]))


def _entry_points() -> Mapping[str, EntryPoint]:
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
