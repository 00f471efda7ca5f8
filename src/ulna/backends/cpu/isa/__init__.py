"""The instruction sets. `host` says which of them this CPU has, without importing them."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ulna.backends.cpu.irbuilder.target import Isa


def instruction_set(name: str, architecture: str, bfloat16: bool = False) -> Isa:
    """The instruction set called `name`. Only "generic" depends on `architecture`."""
    from ulna.backends.cpu.isa import arm, x86

    baseline = arm.Armv8 if architecture == "aarch64" else x86.Sse2
    vector = (
        x86.Avx2,
        x86.Avx2Vnni,
        x86.Avx512,
        x86.Avx512Vnni,
        arm.Neon,
        arm.NeonDot,
        arm.NeonI8mm,
    )
    if bfloat16:
        return {kind.name: kind for kind in (x86.Avx512Bfloat16, arm.NeonBfloat16)}[name]()
    return {kind.name: kind for kind in (baseline, *vector)}[name]()
