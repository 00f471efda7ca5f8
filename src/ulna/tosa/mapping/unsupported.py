"""Operators that are refused by name, since an error about their parts would be unclear."""

from __future__ import annotations

from ulna.errors import UnsupportedError
from ulna.ir.nodes import Op, Value
from ulna.ops.detection import DetectionPostProcess, NonMaxSuppression
from ulna.ops.random import RandomBits
from ulna.ops.small_types import Encode
from ulna.tosa.mapping.mapper import Mapper, maps


@maps(DetectionPostProcess, NonMaxSuppression)
def _suppression(m: Mapper, op: Op, *operands: Value) -> Value:
    raise UnsupportedError(
        "TOSA has no non-maximum suppression: choose this layer's inputs as the outputs"
    )


@maps(RandomBits)
def _random(m: Mapper, op: RandomBits, *operands: Value) -> Value:
    raise UnsupportedError("TOSA has no random numbers")


@maps(Encode)
def _encode(m: Mapper, op: Encode, x: Value) -> Value:
    raise UnsupportedError(f"TOSA's profiles cannot convert to {op.dtype}")
