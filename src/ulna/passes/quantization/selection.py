"""Operators that only choose among elements, and so can work on the stored integers."""

from __future__ import annotations

from ulna.ir.nodes import Op, Value
from ulna.ir.types import Quantization
from ulna.ops.elementwise import Binary, Clamp, Select
from ulna.ops.movement import Pad
from ulna.ops.pooling import Pool
from ulna.ops.reduction import ArgExtreme, Reduce
from ulna.passes.quantization.conversion import convert, encode_number
from ulna.passes.quantization.site import Lowered, Site, Stored, is_narrow


def _held_as_target(site: Site[Op], operands: slice = slice(None)) -> list[Value]:
    return [convert(x, site.target, site.rounding) for x in site.operands[operands]]


def _is_whole(quantization: Quantization | None) -> bool:
    return quantization is not None and quantization.axis is None


def selection(site: Site[Op]) -> Lowered:
    """Select first and convert after, which is the less work when few elements are taken."""
    x, *others = site.operands
    carried = site.op.carried(x.type)
    if carried is None:
        return None
    if any(other.quantization or other.value.dtype.kind == "f" for other in others):
        return concatenation(site)
    results = site.op.apply([operand.value for operand in site.operands]).outputs
    return [
        convert(Stored(value, carried), type.quantization, site.rounding)
        if type.real.dtype.kind == "f"
        else value
        for value, type in zip(results, site.results, strict=True)
    ]


def concatenation(site: Site[Op]) -> Lowered:
    if not _is_whole(site.results[0].quantization):
        return None
    return site.op.apply(_held_as_target(site)).outputs


def clamp(site: Site[Clamp]) -> Lowered:
    if not _is_whole(site.results[0].quantization):
        return None
    low, high = (encode_number(bound, site.target) for bound in (site.op.low, site.op.high))
    return Clamp(low, high)(*_held_as_target(site))


def padding(site: Site[Pad]) -> Lowered:
    if not _is_whole(site.results[0].quantization):
        return None
    return Pad(site.op.pads, encode_number(site.op.value, site.target))(*_held_as_target(site))


def choice(site: Site[Select]) -> Lowered:
    if not _is_whole(site.results[0].quantization):
        return None
    return site.op(site.operands[0].value, *_held_as_target(site, slice(1, None)))


def extreme_of_two(site: Site[Binary]) -> Lowered:
    return concatenation(site) if site.op.function in ("min", "max") else None


def extreme(site: Site[Reduce | Pool]) -> Lowered:
    (x,) = site.operands
    if site.op.function not in ("min", "max") or not _is_whole(x.quantization):
        return None
    found = Stored(site.op(x.value), x.quantization)
    return convert(found, site.results[0].quantization, site.rounding)


def position(site: Site[ArgExtreme]) -> Lowered:
    (x,) = site.operands
    return site.op(x.value) if is_narrow(x.quantization) else None
