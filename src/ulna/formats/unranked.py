"""Inputs of unknown rank.

The IR has no unranked type. Such an input is declared as a vector whose size is a specially named
symbol. Only a `Dispatch` may read it, which builds the real graph once a run gives the shape.
"""

from __future__ import annotations

from ulna.ir.dims import Shape, symbol
from ulna.ir.types import TensorType

_ANY_AXES = "[...]"


def any_shape(name: str) -> Shape:
    return (symbol(f"{name}{_ANY_AXES}"),)


def is_unranked(type: TensorType) -> bool:
    return type.rank == 1 and str(type.shape[0]).endswith(_ANY_AXES)
