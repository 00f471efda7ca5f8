"""Arm NN's names for Ulna's backends."""

from __future__ import annotations

from collections.abc import Iterable

from ulna.backends.registry import available_backends, backend_class
from ulna.errors import InputError, UlnaError

FROM_ARMNN = {"CpuAcc": "cpu", "CpuRef": "reference", "GpuAcc": "gpu", "TosaRef": "tosa"}
_TO_ARMNN = {ours: theirs for theirs, ours in FROM_ARMNN.items()}


def armnn_name(backend: str) -> str:
    """Arm NN's name for one of Ulna's backends. A plug-in backend keeps its own name."""
    return _TO_ARMNN.get(backend, backend)


def supported_backends() -> list[str]:
    return [armnn_name(name) for name in available_backends()]


def choose_backends(preferences: Iterable[str]) -> tuple[list[str], list[str]]:
    """Ulna's names for the available backends in `preferences`, and a warning for each other."""
    chosen, absent = [], []
    for name in dict.fromkeys(preferences):
        try:
            chosen.append(backend_class(FROM_ARMNN.get(name, name)).name)
        except UlnaError:
            absent.append(name)
    if not chosen:
        raise InputError(f"none of the backends {absent} is here; there are {supported_backends()}")
    return chosen, [f"WARNING: the backend {name} is not here, and is skipped" for name in absent]
