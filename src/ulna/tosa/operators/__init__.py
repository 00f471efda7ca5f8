"""What each TOSA operator computes, in Ulna's operators, and which uses of it are errors.

A definition is a function of a `Call` and the operands. `signatures` has already checked the
operands' types.
"""

from __future__ import annotations

from collections.abc import Sequence

from ulna.ir.nodes import Value, as_tuple
from ulna.tosa.operators import elementwise, movement, resize, tensor
from ulna.tosa.operators.call import DEFINITIONS, Call

__all__ = ["Call", "compute", "elementwise", "movement", "resize", "tensor"]


def compute(call: Call, operands: Sequence[Value]) -> tuple[Value, ...]:
    return as_tuple(DEFINITIONS[call.kind](call, *operands))
