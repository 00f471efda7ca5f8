"""Operators that only choose among elements, and so can work on the stored integers."""

from __future__ import annotations

from ulna.ir.nodes import Op, Value, constant
from ulna.ir.types import FLOAT32, Quantization
from ulna.ops.elementwise import Binary, Clamp, cast
from ulna.ops.indexing import Gather, Scatter
from ulna.ops.movement import Pad, broadcast_to
from ulna.ops.pooling import Pool
from ulna.ops.reduction import ArgExtreme, Reduce
from ulna.passes.quantization.conversion import convert, quantize_number, to_stored
from ulna.passes.quantization.site import Lowered, Site, StoredTensor, is_8_or_16_bit


def _is_whole(quantization: Quantization | None) -> bool:
    return quantization is not None and quantization.axis is None


def _is_real(x: StoredTensor) -> bool:
    return x.type.real.dtype == FLOAT32


def selection(site: Site[Op]) -> Lowered:
    """Select first and convert after, which is the less work when few elements are taken."""
    x, *others = site.operands
    carried = site.op.inherited_quantization(x.type)
    if carried is None:
        return None
    if any(map(_is_real, others)):
        return among_several(site)
    results = site.op.apply([operand.value for operand in site.operands]).outputs
    return [
        convert(StoredTensor(value, carried), type.quantization, site.rounding)
        if type.real.dtype == FLOAT32
        else value
        for value, type in zip(results, site.results, strict=True)
    ]


def among_several(site: Site[Op], op: Op | None = None) -> Lowered:
    """Hold all the real operands as the result is held, and then apply `op` or the site's own."""
    if not _is_whole(site.results[0].quantization):
        return None
    held = [
        convert(x, site.target, site.rounding) if _is_real(x) else x.value for x in site.operands
    ]
    return (op or site.op).apply(held).outputs


def clamp(site: Site[Clamp]) -> Lowered:
    if not _is_whole(site.results[0].quantization):
        return None
    bounds = (
        quantize_number(end, site.target, site.rounding) for end in (site.op.low, site.op.high)
    )
    return among_several(site, Clamp(*bounds))


def padding(site: Site[Pad]) -> Lowered:
    if not _is_whole(site.results[0].quantization):
        return None
    filling = quantize_number(site.op.value, site.target, site.rounding)
    return among_several(site, Pad(site.op.pads, filling))


def extreme_of_two(site: Site[Binary]) -> Lowered:
    return among_several(site) if site.op.function in ("min", "max") else None


def scatter(site: Site[Scatter]) -> Lowered:
    return among_several(site) if site.op.combine in ("set", "min", "max") else None


def lookup(site: Site[Gather]) -> Lowered:
    """Decode only what is taken from a table that has a scale for each row or column."""
    table, *indices = (x.value for x in site.operands)
    quantization = site.operands[0].quantization
    if quantization is None or quantization.axis is None:
        return None
    scales, zeros = quantization.arrays(table.rank)

    def taken(x: Value) -> Value:
        return cast(site.op(broadcast_to(x, table.shape), *indices), FLOAT32)

    centred = taken(table) - taken(constant(zeros, table.dtype)) if zeros.any() else taken(table)
    return to_stored(centred * taken(constant(scales)), site.results[0].quantization, site.rounding)


def extreme(site: Site[Reduce | Pool]) -> Lowered:
    (x,) = site.operands
    if site.op.function not in ("min", "max") or not _is_whole(x.quantization):
        return None
    found = StoredTensor(site.op(x.value), x.quantization)
    return convert(found, site.results[0].quantization, site.rounding)


def position(site: Site[ArgExtreme]) -> Lowered:
    (x,) = site.operands
    return site.op(x.value) if is_8_or_16_bit(x.quantization) else None
