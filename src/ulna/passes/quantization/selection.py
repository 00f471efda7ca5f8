"""Lowerings of operators that only copy or compare elements, and so can use the stored integers."""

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


def _is_per_tensor(quantization: Quantization | None) -> bool:
    return quantization is not None and quantization.axis is None


def _is_real(x: StoredTensor) -> bool:
    return x.type.real.dtype == FLOAT32


def movement(site: Site[Op]) -> Lowered:
    """Move the elements first and requantize after, which is less work if few of them are taken."""
    x, *others = site.operands
    inherited = site.op.inherited_quantization(x.type)
    if inherited is None:
        return None
    if any(map(_is_real, others)):
        return on_requantized_operands(site)
    results = site.op.apply([operand.value for operand in site.operands]).outputs
    return [
        convert(StoredTensor(value, inherited), type.quantization, site.rounding)
        if type.real.dtype == FLOAT32
        else value
        for value, type in zip(results, site.results, strict=True)
    ]


def on_requantized_operands(site: Site[Op], op: Op | None = None) -> Lowered:
    """Convert every real operand to the result's quantization, and apply `op` or the site's own."""
    if not _is_per_tensor(site.results[0].quantization):
        return None
    operands = [
        convert(x, site.target, site.rounding) if _is_real(x) else x.value for x in site.operands
    ]
    return (op or site.op).apply(operands).outputs


def clamp(site: Site[Clamp]) -> Lowered:
    if not _is_per_tensor(site.results[0].quantization):
        return None
    bounds = (
        quantize_number(end, site.target, site.rounding) for end in (site.op.low, site.op.high)
    )
    return on_requantized_operands(site, Clamp(*bounds))


def padding(site: Site[Pad]) -> Lowered:
    if not _is_per_tensor(site.results[0].quantization):
        return None
    filling = quantize_number(site.op.value, site.target, site.rounding)
    return on_requantized_operands(site, Pad(site.op.pads, filling))


def min_or_max(site: Site[Binary]) -> Lowered:
    return on_requantized_operands(site) if site.op.function in ("min", "max") else None


def scatter(site: Site[Scatter]) -> Lowered:
    return on_requantized_operands(site) if site.op.combine in ("set", "min", "max") else None


def per_axis_gather(site: Site[Gather]) -> Lowered:
    """Gather from a table with per-axis scales, and dequantize only the gathered elements."""
    table, *indices = (x.value for x in site.operands)
    quantization = site.operands[0].quantization
    if quantization is None or quantization.axis is None:
        return None
    scales, zeros = quantization.arrays(table.rank)

    def taken(x: Value) -> Value:
        return cast(site.op(broadcast_to(x, table.shape), *indices), FLOAT32)

    centred = taken(table) - taken(constant(zeros, table.dtype)) if zeros.any() else taken(table)
    return to_stored(centred * taken(constant(scales)), site.results[0].quantization, site.rounding)


def reduce_min_or_max(site: Site[Reduce | Pool]) -> Lowered:
    (x,) = site.operands
    if site.op.function not in ("min", "max") or not _is_per_tensor(x.quantization):
        return None
    found = StoredTensor(site.op(x.value), x.quantization)
    return convert(found, site.results[0].quantization, site.rounding)


def arg_extreme(site: Site[ArgExtreme]) -> Lowered:
    (x,) = site.operands
    return site.op(x.value) if is_8_or_16_bit(x.quantization) else None
