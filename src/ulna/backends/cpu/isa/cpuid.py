"""An x86-64 CPU's features and identity, from CPUID and XGETBV.

/proc/cpuinfo will not do: under valgrind or an emulator it describes the real CPU, whose
instructions the process may be unable to run.
"""

from __future__ import annotations

import ctypes
import struct
from functools import cache

from ulna.backends.cpu.native.image import Code, Image

# Assembled here, so that a load from the cache need not import LLVM.
CPUID = bytes.fromhex(  # rcx points to the values of eax, ebx, ecx and edx, before and after.
    "53"  # push rbx
    "4989c8"  # mov r8, rcx
    "418b00"  # mov eax, [r8]
    "418b4808"  # mov ecx, [r8 + 8]
    "0fa2"  # cpuid
    "418900"  # mov [r8], eax
    "41895804"  # mov [r8 + 4], ebx
    "41894808"  # mov [r8 + 8], ecx
    "4189500c"  # mov [r8 + 12], edx
    "5b"  # pop rbx
    "c3"  # ret
)
XGETBV = bytes.fromhex(  # uint32_t xgetbv(void)
    "31c9"  # xor ecx, ecx
    "0f01d0"  # xgetbv
    "c3"  # ret
)

_EAX, _EBX, _ECX, _EDX = range(4)
EXTENDED = 0x8000_0000
# For each leaf and subleaf: the register and bit of each feature, under Linux's name for it.
BITS = {
    (1, 0): {
        "ssse3": (_ECX, 9),
        "fma": (_ECX, 12),
        "sse4_1": (_ECX, 19),
        "sse4_2": (_ECX, 20),
        "movbe": (_ECX, 22),
        "osxsave": (_ECX, 27),
        "avx": (_ECX, 28),
        "f16c": (_ECX, 29),
    },
    (7, 0): {
        "bmi1": (_EBX, 3),
        "avx2": (_EBX, 5),
        "bmi2": (_EBX, 8),
        "avx512f": (_EBX, 16),
        "avx512dq": (_EBX, 17),
        "avx512cd": (_EBX, 28),
        "avx512bw": (_EBX, 30),
        "avx512vl": (_EBX, 31),
        "vaes": (_ECX, 9),
        "avx512_vnni": (_ECX, 11),
    },
    (7, 1): {"avx_vnni": (_EAX, 4), "avx512_bf16": (_EAX, 5)},
    (EXTENDED + 1, 0): {"sse4a": (_ECX, 6)},
}
# The bits of XCR0 that say that the operating system saves these registers on a context switch.
YMM_STATE, ZMM_STATE = 0x06, 0xE6


@cache
def _code() -> Code:
    return Code(Image(CPUID + XGETBV, {"cpuid": 0, "xgetbv": len(CPUID)}, {}))


def _cpuid(leaf: int, subleaf: int = 0) -> list[int]:
    registers = (ctypes.c_uint32 * 4)(leaf, 0, subleaf)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(_code().address("cpuid"))
    # rcx is the first argument on Windows, and the fourth elsewhere.
    function(registers, None, None, registers)
    return list(registers)


def identity() -> str:
    """The vendor, and the family and model with their extensions, as Linux shows them."""
    words, version = _cpuid(0), _cpuid(1)[_EAX]
    vendor = struct.pack("<3I", words[_EBX], words[_EDX], words[_ECX]).decode("latin-1").strip()
    family, model = version >> 8 & 15, version >> 4 & 15
    model += (version >> 16 & 15) << 4 if family >= 6 else 0
    family += version >> 20 & 255 if family == 15 else 0
    return f"{vendor} {family} {model}"


def features() -> set[str]:
    """The features that Ulna looks for, of those that the CPU has and the system has enabled."""
    last_leaf = {first: _cpuid(first)[_EAX] for first in (0, EXTENDED)}
    found: set[str] = set()
    for (leaf, subleaf), bits in BITS.items():
        if leaf <= last_leaf[leaf & EXTENDED]:
            registers = _cpuid(leaf, subleaf)
            found |= {name for name, (n, bit) in bits.items() if registers[n] >> bit & 1}
    # XGETBV is an illegal instruction without OSXSAVE.
    xgetbv = ctypes.CFUNCTYPE(ctypes.c_uint32)(_code().address("xgetbv"))
    saved = xgetbv() if "osxsave" in found else 0
    for prefix, needed in (("avx", YMM_STATE), ("avx512", ZMM_STATE)):
        if saved & needed != needed:
            found = {name for name in found if not name.startswith(prefix)}
    return found
