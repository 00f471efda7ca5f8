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
    """`portable` leaves out what only tunes the code, so that other CPUs can find it.

    `choices` leaves out the shapes and outputs, since measured choices serve them all.
    """

    exact: str
    portable: str
    choices: str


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
    chosen = (settings.signature, settings.input_shapes, settings.outputs)
    targets = [(backend.name, backend.fingerprint) for backend in backends]
    build = repr((common, targets, sources, sys.version, np.__version__))
    tuning = [backend.tuning for backend in backends]
    portable = f"{build} {chosen}"
    return BuildKeys(f"{portable} {options.isa} {tuning}", portable, f"choices {build} {tuning}")
