"""Embedding lookups read their table in a product's layout, so a tied table is in memory once."""

from __future__ import annotations

import numpy as np

from ulna.backends.cpu.gemm.blocks.operators import reads_packed_table, stored_format
from ulna.backends.cpu.gemm.blocks.packing import panel_layout
from ulna.backends.cpu.machine import Machine
from ulna.ir.nodes import Node, Value, constant
from ulna.ir.types import INT32
from ulna.ops.gguf import GgufLookup
from ulna.ops.indexing import Gather, take
from ulna.ops.movement import iota


def lower_lookup(node: Node, machine: Machine) -> Value | None:
    if not reads_packed_table(node):
        return None
    assert isinstance(node.op, GgufLookup)
    table, indices = node.inputs
    format = stored_format(node.op.format, table)
    assert format
    layout = panel_layout(format, machine.isa)
    size, width, (starts, unit_sizes) = layout.source.size, layout.width, layout.units
    block, byte = np.divmod(np.arange(int(table.shape[1])), size)
    in_first_column = (block * size + starts[byte]) * width + byte - starts[byte]
    # This checks the indices against the table's own length, without the last panel's padding.
    rows = take(iota(table.shape[0], INT32), indices, 0)[..., None]
    offsets = rows % width * constant(unit_sizes[byte], INT32) + constant(in_first_column, INT32)
    return layout.format.dequantize(Gather()(layout.pack(table), rows // width, offsets))
