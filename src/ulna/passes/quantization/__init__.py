"""Quantization lowering: operators on quantized tensors become arithmetic on plain integers.

A *lowering* is a function that does this for one node, or declines. `lowerings` lists those to try
for each operator and rounding mode. `docs/arithmetic.md` states what they compute.

A *step* is one unit of a quantized tensor, whose real size is the scale. *Centred* integers have
had their zero point subtracted.
"""

from ulna.passes.quantization.lower import lower_quantization
from ulna.passes.quantization.rules import AFTER_LOWERING
from ulna.passes.quantization.site import Lowerings

__all__ = ["AFTER_LOWERING", "Lowerings", "lower_quantization"]
