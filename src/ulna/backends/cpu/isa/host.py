"""Detecting the host CPU's instruction sets and cache sizes, without importing LLVM."""

from __future__ import annotations

import ctypes
import platform
import sys
from functools import cache
from typing import NamedTuple

from ulna.backends.cpu.isa import cpuid
from ulna.backends.cpu.native.image import Code, Image
from ulna.files import system_text

_AVX2 = {"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# The CPU features that each instruction set needs, under Linux's names. The fastest is first.
REQUIREMENTS: dict[str, set[str]] = {
    "avx512-vnni": _AVX512 | {"avx512_vnni"},
    "avx512": _AVX512,
    "avx2-vnni": _AVX2 | {"avx_vnni"},
    "avx2": _AVX2,
    "neon-i8mm": {"asimd", "asimddp", "i8mm"},
    "neon-dot": {"asimd", "asimddp"},
    "neon": {"asimd"},
    "generic": set(),
}


# The instruction sets that may have bfloat16 dot products, and the feature that indicates them.
BFLOAT16 = {"avx512-vnni": "avx512_bf16", "neon-i8mm": "bf16"}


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
def _features() -> set[str]:
    if architecture() == "aarch64":
        if sys.platform != "linux":
            return {"asimd"}
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.restype = ctypes.c_ulong
        # Each feature's entry in the auxiliary vector (AT_HWCAP or AT_HWCAP2), and its bit there.
        bits = {"asimd": (16, 1), "asimddp": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}
        return {name for name, (word, bit) in bits.items() if getauxval(word) >> bit & 1}
    return set() if why_unusable() else cpuid.features()


@cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this CPU can run, best first."""
    features = _features()
    return tuple(name for name, needed in REQUIREMENTS.items() if needed <= features)


def has_bfloat16(isa: str) -> bool:
    return BFLOAT16.get(isa) in _features()


def has_spare_adders(isa: str) -> bool:
    """Whether float additions have pipes of their own: AMD's do from Zen 3, which brought VAES."""
    return isa != "generic" and {"sse4a", "vaes"} <= _features()


@cache
def caches() -> Caches:
    sizes = {}
    for index in range(3):
        folder = f"/sys/devices/system/cpu/cpu0/cache/index{index}"
        level, kind, size = (system_text(f"{folder}/{name}") for name in ("level", "type", "size"))
        if kind != "Instruction" and level in ("1", "2") and size.endswith("K"):
            sizes[f"level{level}"] = int(size[:-1]) << 10
    return Caches(**sizes)
