"""Errors that are both a `UlnaError` and the built-in exception that LiteRT would raise."""

from ulna.errors import UlnaError


class ArgumentError(UlnaError, ValueError):
    pass


class RunError(UlnaError, RuntimeError):
    pass


class ResizeError(ArgumentError, RunError):
    """A tensor cannot be resized as asked. It is caught as a ValueError or as a RuntimeError."""


class DelegateError(ArgumentError, OSError):
    """For a missing library, some LiteRT releases raise ValueError and others OSError."""
