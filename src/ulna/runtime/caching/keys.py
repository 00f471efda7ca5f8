"""All that compiled code depends on beside the model, as text for the keys of the cache."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ulna.backends.interface import Backend
from ulna.runtime.caching.cache import Cache
from ulna.runtime.caching.digests import ULNA, package
from ulna.runtime.settings import Settings


class BuildKeys(NamedTuple):
    """`build` is the options and the sources. `chosen` is the signature, shapes and outputs."""

    build: str
    chosen: str
    backends: Sequence[Backend]

    @property
    def exact(self) -> str:
        return f"{self.choices} {self.chosen}"

    @property
    def choices(self) -> str:
        """Measured choices serve all shapes and outputs."""
        return f"{self.build} {[(backend.name, backend.cache_key) for backend in self.backends]}"

    @property
    def portable(self) -> str:
        """It leaves out what only tunes the code, so that other CPUs can find it."""
        targets = [(backend.name, backend.fingerprint) for backend in self.backends]
        return f"portable {self.build} {targets} {self.chosen}"


def build_keys(settings: Settings, backends: Sequence[Backend], cache: Cache) -> BuildKeys | None:
    """The options, the backends and their source, and Ulna's own. None if they cannot be told."""
    options = settings.options
    # The text of other objects, such as arrays, need not tell all about them.
    given = (value for each in options.backend_options.values() for value in each.values())
    if not all(isinstance(value, bool | int | float | str | None) for value in given):
        return None
    packages = [ULNA, *(package(type(each).__module__.partition(".")[0]) for each in backends)]
    sources = [each.digest(cache) for each in packages]
    if None in sources:
        return None
    # A backend's fingerprint has the instruction set that the option `isa` came to.
    common = vars(options) | dict.fromkeys(("cache_dir", "isa", "ahead_of_time"))
    chosen = (settings.signature, settings.input_shapes, settings.outputs, settings.preprocess)
    return BuildKeys(repr((common, sources, sys.version, np.__version__)), repr(chosen), backends)
