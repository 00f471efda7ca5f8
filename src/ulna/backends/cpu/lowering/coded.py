"""Products whose weights stay in blocks of 4-bit or 8-bit codes, and are decoded as they are read.

A product of one row then reads a sixth of the bytes that floats would take.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.lowering.product import Product
from ulna.backends.cpu.lowering.tiled import Contract, in_panels, panel_vectors
from ulna.ir.dims import static
from ulna.ir.nodes import Node, Value, constant
from ulna.ir.types import FLOAT32, INT8, UINT8, UINT16, UINT32, Array
from ulna.ops.blocks import BlockProduct
from ulna.ops.movement import concat, full, move_axis, reshape

# A code counts for this much until its block is scaled, so that no block's sum can overflow.
CODE_UNIT = 2.0**-18
# Longer blocks are split, so that the error of their sums stays small.
_LONGEST_BLOCK = 512


class CodedContract(Contract):
    """A step has a word of codes for each column.

    A fourth operand, `[panel, block, 2, column]`, has the scales over `CODE_UNIT`, and the zero
    points times `-CODE_UNIT`.
    """

    bits: int
    block: int


def can_stay_coded(node: Node) -> bool:
    assert isinstance(node.op, BlockProduct)
    x, codes, scales, zeros = node.inputs[:4]
    if any(value.data is None for value in (codes, scales, zeros)) or x.type.size == 0:
        return False
    columns, depth = static(codes.shape)
    is_regular = node.op.block % 8 == 0 and depth % node.op.block == 0
    has_scales = scales.shape == (columns, depth // node.op.block) and zeros.shape in (
        (),
        scales.shape,
    )
    return is_regular and has_scales and columns > 0 and x.rank > 1 and codes.dtype in (INT8, UINT8)


def lower_coded(node: Node, isa: Isa) -> Value | None:
    if not isinstance(node.op, BlockProduct):
        return None
    x, weights, *parameters = node.inputs
    (columns, depth), block = static(weights.shape), node.op.block
    codes, scales, zeros = (np.asarray(value.data) for value in (weights, *parameters[:2]))
    least = min(int(codes.min()), 0) if zeros.dtype.kind == "f" else int(codes.min())
    bits = 4 if int(codes.max()) - least < 16 else 8
    part = max(n for n in range(8, _LONGEST_BLOCK + 1, 8) if block % n == 0)
    offsets = np.broadcast_to((least - zeros.astype(FLOAT32)) * CODE_UNIT, scales.shape)
    factors = [x.repeat(block // part, 1) for x in (scales.astype(FLOAT32) / CODE_UNIT, offsets)]
    p = Product(x, weights, None, node.output.shape, FLOAT32, 0, 0)
    dot = replace(isa.float_dot(FLOAT32), temporaries=3)
    panel = isa.lanes(FLOAT32) * panel_vectors(isa, dot, columns, p.pixels, depth)

    def packed(by_column: Array) -> Value:
        return move_axis(in_panels(constant(by_column[None, :, :, None]), 0, panel), 1, -1)

    bias = parameters[2] if parameters[2:] else full((columns,), 0, FLOAT32)
    words = packed(_words(codes - least, bits))
    return CodedContract(*p.tiling(dot), 1, depth, False, panel, bits, part)(
        x,
        reshape(words, (words.shape[0], 1, -1, panel, 1)),
        in_panels(bias[None], 0, panel),
        concat([packed(each) for each in factors], 2),
    )


def _words(codes: Array, bits: int) -> Array:
    codes = np.ascontiguousarray(codes).view(UINT8)
    if bits == 4:
        pairs = codes.view(UINT16)
        codes = (pairs >> 4 | pairs).astype(UINT8)
    return codes.view(UINT32)
