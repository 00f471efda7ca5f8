"""Bit-exact rewrites that clean up after quantization is lowered."""

from __future__ import annotations

import dataclasses

import numpy as np

from ulna.ir.nodes import Node, constant
from ulna.ir.rewrite import Replacement, Uses
from ulna.ir.types import is_integer, limits
from ulna.ops.elementwise import Clamp
from ulna.ops.evaluation import evaluate_node
from ulna.ops.quantized import Rescale, Table
from ulna.passes.quantization.tables import every_value
from ulna.passes.rules import on


@on(Clamp)
def clamp_as_bounds(op: Clamp, node: Node, uses: Uses) -> Replacement:
    """Fold an integer `Clamp` into the `Rescale` before it, or remove it if it has no effect."""
    if not is_integer(node.output.dtype):
        return None
    (x,), (low, high) = node.inputs, map(int, op.within(node.output.dtype))
    made = x.made_by(Rescale)
    before = made[0].range if made else limits(x.dtype)
    least, greatest = (min(max(end, low), high) for end in before)
    if (least, greatest) == before:
        return x
    if made and uses.once(x):
        return dataclasses.replace(made[0], bounds=(least, greatest))(*made[1])
    return None


@on(Table, Clamp)
def merge_tables(op: Table | Clamp, node: Node, uses: Uses) -> Replacement:
    """Fold a `Table` or a `Clamp` into the `Table` that it reads."""
    x, *rest = node.inputs
    made = x.made_by(Table)
    if not made or not uses.once(x):
        return None
    source, first = made[1]
    tables = [value.data for value in (first, *rest) if value.data is not None]
    if len(tables) < len(node.inputs):
        return None
    return Table()(source, constant(evaluate_node(node, tables)[0]))


@on(Table)
def drop_identity_table(op: Table, node: Node, uses: Uses) -> Replacement:
    x, table = node.inputs
    if table.data is None or table.dtype != x.dtype:
        return None
    return x if np.array_equal(table.data, every_value(x.dtype)) else None


AFTER_LOWERING = (clamp_as_bounds, merge_tables, drop_identity_table)
