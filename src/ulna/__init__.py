"""Ulna: a neural-network inference engine that compiles models to vector code at load time."""

from ulna.api import compile, load, read
from ulna.errors import UlnaError
from ulna.runtime.model import Model

__all__ = ["Model", "UlnaError", "compile", "load", "read"]
