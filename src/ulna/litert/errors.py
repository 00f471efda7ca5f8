"""Ulna's errors as the built-in ones that LiteRT's callers catch."""

from ulna.errors import UlnaError


class ArgumentError(UlnaError, ValueError):
    pass


class RunError(UlnaError, RuntimeError):
    pass


class DelegateError(ArgumentError, OSError):
    """LiteRT's releases differ in which of the two they raise for a library that is missing."""
