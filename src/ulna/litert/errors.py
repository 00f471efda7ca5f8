"""Ulna's errors as the built-in ones that LiteRT's callers catch."""

from ulna.errors import UlnaError


class ArgumentError(UlnaError, ValueError):
    pass


class RunError(UlnaError, RuntimeError):
    pass


class ResizeError(ArgumentError, RunError):
    """A tensor cannot be resized as asked. It is caught as a ValueError or as a RuntimeError."""


class DelegateError(ArgumentError, OSError):
    """LiteRT's releases differ in which of the two they raise for a library that is missing."""
