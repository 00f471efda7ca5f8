"""Detecting the host CPU's features, core and cache sizes, without importing LLVM."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from ulna.backends.cpu.isa import cpuid
from ulna.backends.cpu.native.image import Code, Image
from ulna.system import SYSTEM


class Caches(NamedTuple):
    """Bytes of data cache that one core has: one of the fastest, if there are several kinds."""

    level1: int = 32 << 10
    level2: int = 512 << 10


def architecture() -> str:
    return SYSTEM.architecture()


def why_unusable() -> str | None:
    """Why this process cannot run generated code, or None if it can.

    The answer is not cached, since a process may give up executable memory at any time.
    """
    if (name := architecture()) not in SYSTEM.architectures:
        return (
            "it needs a 64-bit Python for Linux on x86-64 or AArch64, Windows on x86-64, or macOS "
            f"on Apple silicon, and this one is for {SYSTEM.name} on {name}"
        )
    try:
        Code(Image(bytes(4), {}, {}))
    except PermissionError:
        guards = SYSTEM.executable_memory_guards
        return f"the system denies this process executable memory, as {guards}"
    return None


@cache
def features() -> set[str]:
    """This CPU's features, under Linux's names."""
    if architecture() == "aarch64":
        return SYSTEM.arm_features()
    return set() if why_unusable() else cpuid.features()


@cache
def identity() -> str:
    """Which core this is, or the fastest if there are several kinds. It is empty if unknown.

    On x86 it is the vendor, family and model: "AuthenticAMD 25 1". On Arm it is the implementer and
    part of MIDR: "0x41 0xd0b". On a Mac, the chip's name stands for the part: "0x61 Apple M2".
    """
    if architecture() == "aarch64":
        return SYSTEM.arm_identity()
    return "" if why_unusable() else cpuid.identity()


@cache
def caches() -> Caches:
    return Caches(**{f"level{level}": size for level, size in SYSTEM.cache_sizes().items()})
