"""PyArmNN raises `RuntimeError` for all that Arm NN refuses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ulna.errors import UlnaError


class ArmNNError(UlnaError, RuntimeError):
    """Programs written for either library can catch it."""


@contextmanager
def as_runtime_error() -> Iterator[None]:
    try:
        yield
    except UlnaError as error:
        raise ArmNNError(str(error)) from None
