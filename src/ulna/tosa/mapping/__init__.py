"""From Ulna's operators to TOSA's. Each family of operators has a file of rules."""

from __future__ import annotations

from ulna.tosa.mapping import control, elementwise, indexing, movement, scaling, tensor, unsupported
from ulna.tosa.mapping.ends import map_graph, refusals
from ulna.tosa.mapping.mapper import RULES

__all__ = [
    "RULES",
    "control",
    "elementwise",
    "indexing",
    "map_graph",
    "movement",
    "refusals",
    "scaling",
    "tensor",
    "unsupported",
]
