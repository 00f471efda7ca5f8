"""Generated code that asks the CPU for its features, so that an exported object can choose."""

from __future__ import annotations

from collections.abc import Collection
from functools import reduce

from ulna.backends.cpu.irbuilder.function import Function, Variable
from ulna.backends.cpu.irbuilder.instructions import Address
from ulna.backends.cpu.irbuilder.memory import stack_memory
from ulna.backends.cpu.irbuilder.module import Module, once_per_module
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.backends.cpu.isa.cpuid import BITS, CPUID, EXTENDED, XGETBV, YMM_STATE, ZMM_STATE
from ulna.ir.types import BOOL, INT64, UINT32
from ulna.system.linux import HWCAP_BITS


def has_features(module: Module, k: Function, names: Collection[str]) -> Vector:
    """Whether the CPU has all these features, and the system has enabled them."""
    tests = {"x86_64": _x86_tests, "aarch64": _arm_tests}[k.isa.architecture.name]
    return reduce(Vector.__and__, tests(module, k, names), k.constant(True, BOOL))


def _has_bits(word: Vector, mask: int) -> Vector:
    return (word.to(INT64) & mask).equals(mask)


def _arm_tests(module: Module, k: Function, names: Collection[str]) -> list[Vector]:
    places = (HWCAP_BITS[name] for name in sorted(names))
    return [_has_bits(k.call_for(INT64, "getauxval", entry), 1 << bit) for entry, bit in places]


def _x86_tests(module: Module, k: Function, names: Collection[str]) -> list[Vector]:
    def cpuid(leaf: int, subleaf: int = 0) -> list[Vector]:
        registers = stack_memory(k, UINT32, 4)
        for n, value in ((0, leaf), (2, subleaf)):
            registers.put(n, k.constant(value, UINT32))
        # Its pointer comes in rcx, which holds the fourth argument.
        k.call(_cpuid_function(module), 0, 0, 0, registers.address)
        return [registers.vector(n) for n in range(4)]

    tests = []
    for (leaf, subleaf), bits in BITS.items():
        if wanted := [place for name, place in bits.items() if name in names]:
            registers = cpuid(leaf, subleaf)
            tests.append(cpuid(leaf & EXTENDED)[0] >= leaf)
            tests += [_has_bits(registers[n], 1 << bit) for n, bit in wanted]
    register, bit = BITS[1, 0]["osxsave"]
    saved = Variable(k.constant(0, UINT32))
    # XGETBV is an illegal instruction without OSXSAVE.
    with k.when(_has_bits(cpuid(1)[register], 1 << bit)):
        saved.set(k.call_for(UINT32, _xgetbv_function(module)))
    for prefix, state in (("avx", YMM_STATE), ("avx512", ZMM_STATE)):
        if any(name.startswith(prefix) for name in names):
            tests.append(_has_bits(saved.get(), state))
    return tests


@once_per_module
def _cpuid_function(module: Module) -> Address:
    return module.add_machine_code(CPUID)


@once_per_module
def _xgetbv_function(module: Module) -> Address:
    return module.add_machine_code(XGETBV)
