"""This machine's CPU: its instruction sets and its caches. A warm load needs no LLVM for it."""

from __future__ import annotations

import ctypes
import platform
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ulna.files import system_text

_AVX2 = {"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# What each instruction set needs, by Linux's names, best first.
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


# The instruction sets that may come with products of bfloat16, and the feature that says so.
BFLOAT16 = {"avx512-vnni": "avx512_bf16", "neon-i8mm": "bf16"}


class Caches(NamedTuple):
    """Bytes of data cache that one core has."""

    level1: int = 32 << 10
    level2: int = 512 << 10


def architecture() -> str:
    return "aarch64" if platform.machine().lower() in ("aarch64", "arm64") else "x86_64"


@cache
def _features() -> set[str]:
    if sys.platform != "linux":
        return {"asimd"} if architecture() == "aarch64" else set()
    if architecture() == "aarch64":
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.restype = ctypes.c_ulong
        # Places in AT_HWCAP and AT_HWCAP2.
        bits = {"asimd": (16, 1), "asimddp": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}
        return {name for name, (word, bit) in bits.items() if getauxval(word) >> bit & 1}
    with Path("/proc/cpuinfo").open() as lines:
        return set(next((line for line in lines if line.startswith("flags")), "").split())


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that this CPU runs, best first."""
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
