"""Arithmetic on two tensors, and resampling: float32 on the centred integers."""

from __future__ import annotations

from ulna.ir.nodes import Value
from ulna.ops.activations import Prelu, SquaredDifference
from ulna.ops.elementwise import Binary, Compare
from ulna.ops.resize import Resize
from ulna.passes.quantization.conversion import decode
from ulna.passes.quantization.scaling import rescale
from ulna.passes.quantization.site import Lowered, Site, Stored, is_narrow


def _in_steps_of_second(a: Stored, b: Stored) -> tuple[Value, Value]:
    return a.centred() if a.scale == b.scale else a.centred() * (a.scale / b.scale), b.centred()


def arithmetic(site: Site[Binary]) -> Lowered:
    if not site.is_narrow:
        return None
    (a, b), target = site.operands, site.target
    if site.op.function in ("add", "sub"):
        return rescale(site.op(*_in_steps_of_second(a, b)), b.scale / target.scale, target)
    if site.op.function in ("mul", "div"):
        unit = a.scale * b.scale if site.op.function == "mul" else a.scale / b.scale
        return rescale(site.op(a.centred(), b.centred()), unit / target.scale, target)
    return None


def squared_difference(site: Site[SquaredDifference]) -> Lowered:
    if not site.is_narrow:
        return None
    (a, b), target = site.operands, site.target
    return rescale(site.op(*_in_steps_of_second(a, b)), b.scale**2 / target.scale, target)


def comparison(site: Site[Compare]) -> Lowered:
    a, b = site.operands
    alike = is_narrow(a.quantization) and a.quantization == b.quantization
    return site.op(a.value, b.value) if alike else None


def prelu(site: Site[Prelu]) -> Lowered:
    x, alpha = site.operands
    if not (is_narrow(x.quantization) and is_narrow(site.results[0].quantization)):
        return None
    return rescale(site.op(x.centred(), decode(alpha)), x.scale / site.target.scale, site.target)


def interpolation(site: Site[Resize]) -> Lowered:
    if not site.is_narrow or site.op.fill:
        return None
    (x,) = site.operands
    return rescale(site.op(x.centred()), x.scale / site.target.scale, site.target)
