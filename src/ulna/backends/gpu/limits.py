"""What the generators need to know of an adapter."""

from __future__ import annotations

from dataclasses import dataclass

# The most turns of one invocation's loop. More would be slower than a CPU, and Mesa's software
# driver cuts a shader short after four times as many.
LONGEST_LOOP = 16384
LARGEST_TEAM = 256


@dataclass(frozen=True)
class Limits:
    """`lanes` is a guess at how many invocations run at once; WebGPU does not tell.

    A software driver has no latency to hide and compiles slowly, so it is given short code.
    """

    invocations: int
    workgroup_bytes: int
    workgroups: int
    binding_bytes: int
    lanes: int
    has_float16: bool
    is_software: bool
