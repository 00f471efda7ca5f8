"""Detecting the host CPU's features, core and cache sizes, without importing LLVM."""

from __future__ import annotations

import ctypes
import platform
import sys
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from ulna.backends.cpu.isa import cpuid
from ulna.backends.cpu.native.image import Code, Image
from ulna.files import system_text

if TYPE_CHECKING:
    from ulna.backends.cpu.cores import Core


class Caches(NamedTuple):
    """Bytes of data cache that one core has."""

    level1: int = 32 << 10
    level2: int = 512 << 10


def architecture() -> str:
    """The architecture of this process. A 32-bit Python may be running on a 64-bit kernel."""
    machine = platform.machine().lower()
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    if sys.maxsize > 2**32:
        return machine
    names = {"x86_64": "i686", "aarch64": "armv7", "armv8l": "armv7", "armv7l": "armv7"}
    return names.get(machine, machine)


def why_unusable() -> str | None:
    """Why this process cannot run generated code, or None if it can.

    The answer is not cached, since a process may give up executable memory at any time.
    """
    if (name := architecture()) not in ("x86_64", "aarch64"):
        return f"it needs a 64-bit Python on x86-64 or AArch64, and this one is for {name}"
    try:
        Code(Image(bytes(4), {}, {}))
    except PermissionError:
        return (
            "the system denies this process executable memory, as PR_SET_MDWE, SELinux and "
            "systemd's MemoryDenyWriteExecute do"
        )
    return None


@cache
def features() -> set[str]:
    """This CPU's features, under Linux's names."""
    if architecture() == "aarch64":
        if sys.platform != "linux":
            return {"asimd"}
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.restype = ctypes.c_ulong
        # Each feature's entry in the auxiliary vector (AT_HWCAP or AT_HWCAP2), and its bit there.
        bits = {"asimd": (16, 1), "asimdhp": (16, 10), "asimddp": (16, 20)}
        bits |= {"i8mm": (26, 13), "bf16": (26, 14)}
        return {name for name, (word, bit) in bits.items() if getauxval(word) >> bit & 1}
    return set() if why_unusable() else cpuid.features()


def core_name() -> str:
    # SSE4a is AMD's alone, and VAES came with Zen 3.
    return "zen" if {"sse4a", "vaes"} <= features() else "generic"


@cache
def _cores() -> dict[str, Core]:
    from ulna.backends.cpu.cores import GENERIC, ZEN

    return {"generic": GENERIC, "zen": ZEN}


def core() -> Core:
    """The cost model's table for this CPU. A load from the cache does not import the tables."""
    return _cores()[core_name()]


@cache
def caches() -> Caches:
    sizes = {}
    for index in range(3):
        folder = f"/sys/devices/system/cpu/cpu0/cache/index{index}"
        level, kind, size = (system_text(f"{folder}/{name}") for name in ("level", "type", "size"))
        if kind != "Instruction" and level in ("1", "2") and size.endswith("K"):
            sizes[f"level{level}"] = int(size[:-1]) << 10
    return Caches(**sizes)
