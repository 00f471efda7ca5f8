"""The types that a file declares for a graph's inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.onnx.messages import TensorTypeProto, ValueInfoProto
from ulna.formats.onnx.tensors import dtype_of
from ulna.formats.unranked import any_shape
from ulna.ir.dims import Dim, fresh_symbol, symbol
from ulna.ir.types import FLOAT32, DType, TensorType

# Exporters write these for "any size", without meaning that two such axes are equal.
_PLACEHOLDERS = {"", "?", "*", "-1", "None", "none", "null", "unk", "unknown", "dynamic"}


def _declared(info: ValueInfoProto) -> TensorTypeProto | None:
    type = info.type
    if type and type.optional_type:
        type = type.optional_type.elem_type
    return type.tensor_type if type else None


def _dtype(info: ValueInfoProto) -> DType:
    if info.type is None:
        raise ModelError(f"{info.name!r} has no declared type")
    if (declared := _declared(info)) is None:
        raise UnsupportedError(
            f"a model's inputs and outputs must be tensors; {info.name!r} is not"
        )
    return dtype_of(declared.elem_type)


def declared_shape(info: ValueInfoProto) -> list[int | str | None] | None:
    """Each axis's size, or its name, or None. It is None itself if the rank is not declared."""
    declared = _declared(info)
    if declared is None or declared.shape is None:
        return None
    return [
        dim.dim_param or None if dim.dim_value is None or dim.dim_value < 0 else dim.dim_value
        for dim in declared.shape.dim
    ]


def input_type(
    info: ValueInfoProto, given: Sequence[int] | None = None, shares_names: bool = True
) -> TensorType:
    """Axes of one name in different inputs may share a symbol. Those within one input do not."""
    dtype, declared = _dtype(info), declared_shape(info)
    if given is not None:
        return TensorType(tuple(given), dtype)
    if declared is None:
        return TensorType(any_shape(info.name), dtype)
    shape: list[Dim] = []
    for axis, size in enumerate(declared):
        if isinstance(size, int):
            shape.append(size)
        elif size and shares_names and size not in _PLACEHOLDERS and size not in declared[:axis]:
            shape.append(symbol(size))
        else:
            shape.append(symbol(f"{info.name}[{axis}]"))
    return TensorType(tuple(shape), dtype)


def open_type(info: ValueInfoProto) -> TensorType:
    """What is declared of an output that only a run will give; failing that, a float vector."""
    dtype, shape = _dtype(info) if info.type else FLOAT32, declared_shape(info)
    sizes = [None] if shape is None else shape
    return TensorType(tuple(n if isinstance(n, int) else fresh_symbol() for n in sizes), dtype)
