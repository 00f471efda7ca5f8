"""Arithmetic on two tensors, in nearest rounding: float32 on the centred integers."""

from __future__ import annotations

from ulna.ops.elementwise import Binary
from ulna.passes.quantization.scaling import rescale
from ulna.passes.quantization.site import Lowered, Site


def arithmetic(site: Site[Binary]) -> Lowered:
    if not site.is_narrow:
        return None
    (a, b), target = site.operands, site.target
    if site.op.function in ("add", "sub"):
        first = a.centred() if a.scale == b.scale else a.centred() * (a.scale / b.scale)
        return rescale(site.op(first, b.centred()), b.scale / target.scale, target)
    if site.op.function in ("mul", "div"):
        unit = a.scale * b.scale if site.op.function == "mul" else a.scale / b.scale
        return rescale(site.op(a.centred(), b.centred()), unit / target.scale, target)
    return None
