"""What the operators that have subgraphs share."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.errors import UndecidedError
from ulna.formats.onnx.node import Item
from ulna.ir.nodes import Value
from ulna.limits import UNROLLED


def tensors_only(items: Sequence[Item]) -> list[Value]:
    """A graph has no sequences, so a body that passes one on must be inlined."""
    tensors = [item for item in items if isinstance(item, Value)]
    if len(tensors) < len(items):
        raise UndecidedError("a body passes on a sequence or an optional")
    return tensors


def check_unrolled(iterations: int) -> None:
    UNROLLED.check(iterations, "a sequence, or a loop whose structure changes as it goes, takes")
