"""32-bit Arm. It is only an export target, so the system's linker relocates its code."""

from __future__ import annotations

from ulna.backends.cpu.irbuilder.target import Architecture, Isa


class Armv7Neon(Isa):
    """A Cortex-A7 or any later core, using only LLVM's target-independent operations."""

    name = "neon"
    architecture = Architecture("armv7", "armv7-unknown-linux-gnueabihf", {}, b"", "neon")
    llvm_cpu = "generic"
    llvm_features = "+neon,+vfp3"
    converts_float16 = False
