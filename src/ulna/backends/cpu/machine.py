"""The target of code generation: instruction set, thread count and properties of the core."""

from __future__ import annotations

from dataclasses import dataclass, field

from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.isa.host import Caches


@dataclass(frozen=True)
class Machine:
    isa: Isa
    threads: int = 1
    caches: Caches = field(default_factory=Caches)
    has_spare_adders: bool = False
