"""Quantization lowering: operators on real numbers become arithmetic on stored integers.

A *form* is one way to compute an operator. `forms` lists them by operator and rounding, and each
family has a file. `docs/arithmetic.md` states what they compute.
"""

from ulna.passes.quantization.lower import lower_quantization
from ulna.passes.quantization.rules import AFTER_LOWERING
from ulna.passes.quantization.site import Lowerings

__all__ = ["AFTER_LOWERING", "Lowerings", "lower_quantization"]
