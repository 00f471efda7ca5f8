"""What the generators need to know of an adapter."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """`lanes` is a guess at how many invocations run at once; WebGPU does not tell."""

    invocations: int
    workgroup_bytes: int
    workgroups: int
    binding_bytes: int
    lanes: int
    has_float16: bool
