"""The custom operators that LiteRT's quantization tools put into a model."""

from __future__ import annotations

import math

import numpy as np

from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.registry import custom
from ulna.ir.conditions import require, require_equal
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32
from ulna.ops.elementwise import cast
from ulna.ops.movement import move_axis, reshape
from ulna.ops.quantized import dequantize

_LARGEST_MATRIX = 64


@custom("aeq.hadamard_rotation")
def hadamard_rotation(context: OperatorContext, x: Value) -> Value:
    """The orthonormal Walsh-Hadamard transform of each block of the last axis."""
    size = context.named_options.integer("hadamard_size")
    require(x.rank and size > 0 and size.bit_count() == 1, "the size must be a power of two")
    require_equal(x.shape[-1] % size, 0, f"blocks of {size} must fill the last axis")
    blocks, left = reshape(x, (x.type.size // size, size)), size
    # A large Hadamard matrix is a Kronecker product of small ones, so apply those in turn.
    while left > 1:
        radix = min(left, _LARGEST_MATRIX)
        transformed = reshape(blocks, (x.type.size // radix, radix)) @ _hadamard_matrix(radix)
        blocks = move_axis(reshape(transformed, (x.type.size // size, size // radix, radix)), 2, 1)
        left //= radix
    return reshape(blocks, x.shape)


def _hadamard_matrix(size: int) -> Value:
    shared_bits = np.array([[(row & n).bit_count() for n in range(size)] for row in range(size)])
    return constant((-1) ** shared_bits / math.sqrt(size), FLOAT32)


@custom("NumericVerify")
def numeric_verify(context: OperatorContext, x: Value, exact: Value) -> Value:
    """The quantization error, for LiteRT's quantization debugger. A large one is not an error."""
    return cast(dequantize(x), FLOAT32) - exact
