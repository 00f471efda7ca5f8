"""An x86-64 CPU's features, from CPUID and XGETBV.

/proc/cpuinfo will not do: under valgrind or an emulator it describes the real CPU, whose
instructions the process may be unable to run.
"""

from __future__ import annotations

import ctypes

from ulna.backends.cpu.native.image import Code, Image

# Assembled here, so that a load from the cache need not import LLVM.
_CPUID = bytes.fromhex(  # void cpuid(uint32_t leaf, uint32_t subleaf, uint32_t registers[4])
    "53"  # push rbx
    "4989d0"  # mov r8, rdx
    "89f8"  # mov eax, edi
    "89f1"  # mov ecx, esi
    "0fa2"  # cpuid
    "418900"  # mov [r8], eax
    "41895804"  # mov [r8 + 4], ebx
    "41894808"  # mov [r8 + 8], ecx
    "4189500c"  # mov [r8 + 12], edx
    "5b"  # pop rbx
    "c3"  # ret
)
_XGETBV = bytes.fromhex(  # uint32_t xgetbv(void)
    "31c9"  # xor ecx, ecx
    "0f01d0"  # xgetbv
    "c3"  # ret
)

_EAX, _EBX, _ECX = range(3)
_EXTENDED = 0x8000_0000
# For each leaf and subleaf: the register and bit of each feature, under Linux's name for it.
_BITS = {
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
    (_EXTENDED + 1, 0): {"sse4a": (_ECX, 6)},
}
# The bits of XCR0 that say that the operating system saves these registers on a context switch.
_YMM_STATE, _ZMM_STATE = 0x06, 0xE6


def features() -> set[str]:
    """The features that Ulna looks for, of those that the CPU has and the system has enabled."""
    code = Code(Image(_CPUID + _XGETBV, {"cpuid": 0, "xgetbv": len(_CPUID)}, {}))
    word = ctypes.c_uint32
    call_cpuid = ctypes.CFUNCTYPE(None, word, word, ctypes.c_void_p)(code.address("cpuid"))

    def cpuid(leaf: int, subleaf: int = 0) -> list[int]:
        registers = (word * 4)()
        call_cpuid(leaf, subleaf, registers)
        return list(registers)

    last_leaf = {first: cpuid(first)[_EAX] for first in (0, _EXTENDED)}
    found: set[str] = set()
    for (leaf, subleaf), bits in _BITS.items():
        if leaf <= last_leaf[leaf & _EXTENDED]:
            registers = cpuid(leaf, subleaf)
            found |= {name for name, (n, bit) in bits.items() if registers[n] >> bit & 1}
    # XGETBV is an illegal instruction without OSXSAVE.
    saved = ctypes.CFUNCTYPE(word)(code.address("xgetbv"))() if "osxsave" in found else 0
    for prefix, needed in (("avx", _YMM_STATE), ("avx512", _ZMM_STATE)):
        if saved & needed != needed:
            found = {name for name in found if not name.startswith(prefix)}
    return found
