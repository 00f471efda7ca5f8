"""Helpers for the operators that have subgraphs: If, Loop, Scan and SequenceMap."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.errors import UndecidedError
from ulna.formats.onnx.node import Item
from ulna.ir.nodes import Value
from ulna.limits import UNROLLED


def tensors_only(items: Sequence[Item]) -> list[Value]:
    """`items`, which must be tensors.

    The IR has no sequences or optionals. The `UndecidedError` tells the caller to inline or unroll
    the subgraph instead of building a control-flow operator.
    """
    tensors = [item for item in items if isinstance(item, Value)]
    if len(tensors) < len(items):
        raise UndecidedError("a body passes on a sequence or an optional")
    return tensors


def check_unrolled(iterations: int) -> None:
    UNROLLED.check(iterations, "a sequence, or a loop whose structure changes as it goes, takes")
