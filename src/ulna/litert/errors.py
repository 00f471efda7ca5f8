"""Ulna's errors as the built-in ones that LiteRT's callers catch."""

from collections.abc import Iterator
from contextlib import contextmanager

from ulna.errors import UlnaError


class ArgumentError(UlnaError, ValueError):
    pass


class RunError(UlnaError, RuntimeError):
    pass


class DelegateError(ArgumentError, OSError):
    """LiteRT's releases differ in which of the two they raise for a library that is missing."""


@contextmanager
def raising(kind: type[UlnaError]) -> Iterator[None]:
    try:
        yield
    except UlnaError as error:
        raise kind(str(error)) from None
