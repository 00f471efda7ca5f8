"""The types that a file declares for a graph's inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.onnx.messages import (
    Dimension,
    ShapeProto,
    TensorTypeProto,
    TypeProto,
    ValueInfoProto,
    message,
)
from ulna.formats.onnx.naming import element_name
from ulna.formats.onnx.tensors import DTYPE_NAMES, dtype_of
from ulna.formats.unranked import any_shape
from ulna.ir.dims import Dim, fresh_symbol, symbol
from ulna.ir.types import FLOAT32, DType, TensorType

# Exporters write these for "any size", without meaning that two such axes are equal.
_PLACEHOLDERS = {"", "?", "*", "-1", "None", "none", "null", "unk", "unknown", "dynamic"}
INT64_CODE, STRING_CODE = 7, 8


def type_notation(type: TypeProto | None) -> str | None:
    """A type as ONNX's documents write it, such as `seq(tensor(float))`; None if it is absent."""

    def element(code: int) -> str:
        return element_name(DTYPE_NAMES.get(code, "undefined"))

    if type is None:
        return None
    if type.optional_type:
        return f"optional({type_notation(type.optional_type.elem_type)})"
    if type.sequence_type:
        return f"seq({type_notation(type.sequence_type.elem_type)})"
    if type.map_type:
        return f"map({element(type.map_type.key_type)},{type_notation(type.map_type.value_type)})"
    return f"tensor({element(type.tensor_type.elem_type)})" if type.tensor_type else None


def without_optional(type: TypeProto | None) -> TypeProto | None:
    return type.optional_type.elem_type if type and type.optional_type else type


def tensor_type_in(type: TypeProto | None) -> TensorTypeProto | None:
    """The type of a tensor, or of the tensors in a sequence or an optional."""
    type = without_optional(type)
    if type and type.sequence_type:
        type = type.sequence_type.elem_type
    return type.tensor_type if type else None


def tensor_info(name: str, code: int, shape: Sequence[int | None] | None = None) -> ValueInfoProto:
    """The declaration of a tensor whose element type has the number `code`."""
    tensor = message(TensorTypeProto, elem_type=code)
    if shape is not None:
        tensor.shape = message(ShapeProto, dim=[message(Dimension, dim_value=n) for n in shape])
    return message(ValueInfoProto, name=name, type=message(TypeProto, tensor_type=tensor))


def _declared(info: ValueInfoProto) -> TensorTypeProto | None:
    type = without_optional(info.type)
    return type.tensor_type if type else None


def _dtype(info: ValueInfoProto) -> DType:
    if info.type is None:
        raise ModelError(f"{info.name!r} has no declared type")
    if (declared := _declared(info)) is None:
        raise UnsupportedError(
            f"{info.name!r} has the type {type_notation(info.type) or 'of no dense tensor'}, "
            "which Ulna does not support there"
        )
    return dtype_of(declared.elem_type)


def declared_shape(info: ValueInfoProto) -> list[int | str | None] | None:
    """For each axis its size, its name, or None. The result is None if no rank is declared."""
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
    """The type of an input, with the shape `given` in place of the declared one.

    With `shares_names`, axes of different inputs that have the same name get the same symbol.
    Two axes of one input never do, because exporters name unrelated axes alike.
    """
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
    """The declared type of an output whose layers are translated only during a run.

    An undeclared element type is taken as float32, and an undeclared shape as a vector.
    """
    dtype, shape = _dtype(info) if info.type else FLOAT32, declared_shape(info)
    sizes = [None] if shape is None else shape
    return TensorType(tuple(n if isinstance(n, int) else fresh_symbol() for n in sizes), dtype)
