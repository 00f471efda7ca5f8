"""The forms of `rounding="nearest"`, which are shaped for speed.

Sums are of integers. All else is float32 addition, multiplication, division and square root, which
every machine rounds alike, and then one `Rescale`.
"""

from ulna.passes.quantization.nearest import (
    arithmetic,
    functions,
    normalization,
    recurrent,
    reduction,
)

__all__ = ["arithmetic", "functions", "normalization", "recurrent", "reduction"]
