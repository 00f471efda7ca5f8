"""Calling the Windows API, whose arguments are all integers or pointers."""

from __future__ import annotations

import ctypes
import importlib
from functools import cache
from typing import Any

# Type checkers on other systems do not know the names that only Windows has.
_ctypes: Any = ctypes

INFINITE = 0xFFFFFFFF
# These return a pointer or a handle. The others return 32 bits, and leave the rest undefined.
_RETURN_POINTERS = {"CreateJobObjectW", "CreateMutexW", "CreateSemaphoreW", "CreateThread"}
_RETURN_POINTERS |= {"GetCurrentProcess", "GetStdHandle", "OpenProcess", "VirtualAlloc"}
pointer = ctypes.byref


@cache
def library(name: str) -> ctypes.CDLL:
    """Ulna's own object for it. Those of `ctypes.windll` are shared with the program."""
    loaded: ctypes.CDLL = _ctypes.WinDLL(name, use_last_error=True)
    return loaded


kernel32 = library("kernel32")


def call(name: str, *arguments: Any, dll: str = "kernel32") -> int:
    function = getattr(library(dll), name)
    function.restype = ctypes.c_size_t if name in _RETURN_POINTERS else ctypes.c_uint32
    return int(function(*(ctypes.c_size_t(x) if isinstance(x, int) else x for x in arguments)))


def checked(name: str, *arguments: Any, dll: str = "kernel32") -> int:
    """As `call`, for a function that fails with zero. That raises an `OSError`."""
    if not (result := call(name, *arguments, dll=dll)):
        raise error_of(_ctypes.get_last_error())
    return result


def error_of(code: int) -> OSError:
    error: OSError = _ctypes.WinError(code)
    return error


def handle_of(descriptor: int) -> int:
    return int(importlib.import_module("msvcrt").get_osfhandle(descriptor))
