"""The target of code generation: instruction set, thread count, caches and core."""

from __future__ import annotations

from dataclasses import dataclass, field

from ulna.backends.cpu.cores import GENERIC, Core
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.isa.host import Caches


@dataclass(frozen=True)
class Machine:
    isa: Isa
    threads: int = 1
    caches: Caches = field(default_factory=Caches)
    core: Core = GENERIC
    # Whether the user accepts an error like that of rounding a product's operands to float16.
    allows_float16: bool = False

    def level2_bytes(self, share: float) -> int:
        """That fraction of one core's L2 cache."""
        return int(self.caches.level2 * share)
