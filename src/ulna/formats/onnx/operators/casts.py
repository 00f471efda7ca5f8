"""Casts, and the operators that pack and unpack sub-byte integers."""

from __future__ import annotations

from typing import Any, get_args

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir.conditions import require
from ulna.ir.nodes import Value
from ulna.ir.types import BOOL, FLOAT32, UINT8
from ulna.ops.elementwise import Bitcast, cast
from ulna.ops.gguf import FLOAT_FORMATS, FORMATS, DequantizeBlocks
from ulna.ops.movement import move_axis, reshape
from ulna.ops.packing import Pack, Unpack
from ulna.ops.small_types import PowerRounding, convert

# The GGUF formats that ONNX names.
PACKED_FORMATS = [name for name in FORMATS if name not in FLOAT_FORMATS]


@operator("Cast", "CastLike")
def _cast(node: OnnxNode) -> Value:
    dtype = node.dtype("to") if node.operator == "Cast" else node.input(1).type.real.dtype
    rounding: Any = node.choice("round_mode", get_args(PowerRounding), "up")
    return convert(node.input(0), dtype, node.flag("saturate", True), rounding)


@operator("BitCast")
def _bit_cast(node: OnnxNode) -> Value:
    x, dtype = node.input(0), node.dtype("to")
    bits = cast(x, UINT8) if x.dtype == BOOL else x
    return cast(Bitcast(UINT8 if dtype == BOOL else dtype)(bits), dtype)


@operator("Pack", "Unpack")
def _packing(node: OnnxNode) -> Value:
    bits, axis = node.integer("bits", None), node.integer("axis", -1)
    if bits is None:
        radix, group = node.integer("radix"), node.integer("group_size")
    else:
        require(1 <= bits <= 8, f"a code cannot have {bits} bits")
        radix, group = 2**bits, 1
    x = move_axis(node.input(0), axis, -1)
    if node.operator == "Pack":
        return move_axis(Pack(radix, group, node.dtype("output_type", UINT8))(x), -1, axis)
    return move_axis(Unpack(radix, group, node.size(1))(x), -1, axis)


@operator("DequantizePacked")
def _dequantize_packed(node: OnnxNode) -> Value:
    op = DequantizeBlocks(node.mapped("format", {f"gguf:{name}": name for name in PACKED_FORMATS}))
    numbers = reshape(op(node.input(0)), node.integers("shape"))
    return cast(numbers, node.dtype("output_dtype", FLOAT32))
