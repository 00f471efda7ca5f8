"""Names and encodings that the reader and the ONNX Runtime front share. It imports no reader."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from ulna.errors import InputError

Size = TypeVar("Size")

_SPELLINGS = {"float32": "float", "float64": "double"}


def element_name(dtype_name: str) -> str:
    """ONNX's spelling of a NumPy type's name."""
    return _SPELLINGS.get(dtype_name, dtype_name.replace("_", ""))


def packed_names(name: str) -> tuple[str, str]:
    """The two tensors that hold the sequence or optional `name`, as `containers` describes."""
    return f"{name}.elements", f"{name}.shapes"


def member_name(name: str, position: int) -> str:
    """The output that holds one tensor of the sequence `name`."""
    return f"{name}[{position}]"


def packed_shapes(shapes: Sequence[Sequence[Size]] | None) -> list[Size | int]:
    """The rank of each shape followed by its sizes. None, an empty optional, gives `[-1]`."""
    packed: list[Size | int] = [-1] if shapes is None else []
    for shape in shapes or ():
        packed += [len(shape), *shape]
    return packed


def unpacked_shapes(packed: list[int]) -> list[list[int]] | None:
    """The inverse of `packed_shapes`."""
    if packed == [-1]:
        return None
    shapes, position = [], 0
    while position < len(packed):
        rank = packed[position]
        shape = packed[position + 1 : position + 1 + rank]
        if len(shape) != rank or min(shape, default=0) < 0:
            raise InputError(f"expected each tensor's rank and then its sizes, but got {packed}")
        shapes.append(shape)
        position += 1 + rank
    return shapes
