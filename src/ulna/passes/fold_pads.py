"""Fold a `Pad` into the padding of the convolution or pooling that reads it."""

import dataclasses

from ulna.ir.dims import is_static
from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import Replacement, Uses, with_operands
from ulna.ir.types import limits
from ulna.ops.contraction import Conv
from ulna.ops.elementwise import Clamp
from ulna.ops.movement import Pad, Pads, Transpose
from ulna.ops.pooling import Pool
from ulna.passes.rules import match_producer, on


def _spatial_pad(value: Value) -> tuple[Pad, Value] | None:
    made = match_producer(value, Pad)
    if (transposition := match_producer(value, Transpose)) and (
        made := match_producer(transposition[1], Pad)
    ):
        pads = tuple(made[0].pads[axis] for axis in transposition[0].order)
        made = Pad(pads, made[0].value), transposition[0](made[1])
    return made if made and made[0].pads[0] == made[0].pads[-1] == (0, 0) else None


def _added(pad: Pad, pads: Pads) -> Pads:
    return tuple((a + c, b + d) for (a, b), (c, d) in zip(pad.pads[1:-1], pads, strict=True))


@on(Conv)
def fold_pad_into_conv(op: Conv, node: Node, uses: Uses) -> Replacement:
    made = _spatial_pad(node.inputs[0])
    if not made or made[0].value != op.input_zero:
        return None
    padded = dataclasses.replace(op, pads=_added(made[0], op.pads))
    return with_operands(node, [made[1], *node.inputs[1:]], padded).output


@on(Pool)
def fold_pad_into_pool(op: Pool, node: Node, uses: Uses) -> Replacement:
    made = _spatial_pad(node.inputs[0])
    if not made or op.rounds_up:
        return None
    pad, x = made
    padded = dataclasses.replace(op, pads=_added(pad, op.pads))
    if op.function == "max":
        fits = _is_neutral_for_max(pad.value, x, padded)
    else:
        unpadded = all(pair == (0, 0) for pair in op.pads)
        fits = pad.value == 0 and (op.counts_padding or unpadded or op.function == "add")
        padded = dataclasses.replace(padded, counts_padding=True)
    return with_operands(node, [x], padded).output if fits else None


def _is_neutral_for_max(value: float, x: Value, pool: Pool) -> bool:
    """Whether padding with `value` gives the same maxima as `pool`, which ignores padding."""
    least = limits(x.dtype)[0]
    if x.quantization:
        least = (least - x.quantization.zero_point) * x.quantization.scale
    if value <= least:
        return True
    # After a ReLU, padding with zeros is equivalent too, unless a window holds only padding.
    clamp = x.made_by(Clamp)
    if not clamp or x.quantization or value > min(clamp[0].low, clamp[0].high):
        return False
    reaches = [
        size - pad for size, pair in zip(pool.window, pool.pads, strict=True) for pad in pair
    ]
    if not is_static([*reaches, *x.shape[1:-1]]):
        return False
    return min(reaches, default=1) > 0 and set(pool.dilations) <= {1} and 0 not in x.shape[1:-1]
