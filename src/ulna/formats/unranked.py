"""An input that may have any rank. A vector stands for it, and only a `Dispatch` may read that."""

from __future__ import annotations

from ulna.ir.dims import Shape, symbol
from ulna.ir.types import TensorType

_ANY_AXES = "[...]"


def any_shape(name: str) -> Shape:
    return (symbol(f"{name}{_ANY_AXES}"),)


def is_unranked(type: TensorType) -> bool:
    return type.rank == 1 and str(type.shape[0]).endswith(_ANY_AXES)
