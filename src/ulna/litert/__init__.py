"""LiteRT's Python interface, on Ulna: `from ulna.litert import Interpreter, load_delegate`."""

from ulna.litert.delegates import Delegate, load_delegate
from ulna.litert.interpreter import (
    Interpreter,
    InterpreterWithCustomOps,
    OpResolverType,
    SignatureRunner,
)

__all__ = [
    "Delegate",
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "SignatureRunner",
    "load_delegate",
]
# The LiteRT release whose API this package follows.
__version__ = "2.4.1"
