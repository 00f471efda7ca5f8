"""Finds the instruction sets. Every list of them is derived from their classes."""

from __future__ import annotations

from functools import cache

from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.isa import arm, arm32, host, x86


@cache
def all_instruction_sets() -> tuple[Isa, ...]:
    """Those that need the most features come first. A bfloat16 variant shares its parent's name."""
    classes = (
        kind
        for module in (x86, arm, arm32)
        for kind in vars(module).values()
        if isinstance(kind, type) and issubclass(kind, Isa) and kind.__module__ == module.__name__
    )
    found = (kind() for kind in classes if vars(kind).keys() & {"name", "requires"})
    return tuple(sorted(found, key=lambda isa: -len(isa.requires)))


def names(architecture: str) -> list[str]:
    """The names of an architecture's instruction sets, the best first."""
    own = (isa for isa in all_instruction_sets() if isa.architecture.name == architecture)
    return [isa.name for isa in own if not isa.has_bfloat16]


def instruction_set(name: str, architecture: str, bfloat16: bool = False) -> Isa:
    """The instruction set called `name`. `architecture` decides where several have that name."""
    named = [isa for isa in all_instruction_sets() if isa.name == name]
    variants = [isa for isa in named if isa.has_bfloat16 == bfloat16] or named
    return max(variants, key=lambda isa: isa.architecture.name == architecture)


@cache
def available() -> tuple[str, ...]:
    """The names of those that this CPU can run, the best first."""
    architecture = host.architecture()
    return tuple(n for n in names(architecture) if can_run(instruction_set(n, architecture)))


def can_run(isa: Isa) -> bool:
    return isa.architecture.name == host.architecture() and isa.requires <= host.features()
