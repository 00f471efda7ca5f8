"""The lowerings for `rounding="nearest"`, which are designed for speed.

They sum only integers, and end in one `Rescale`. All their other steps are float32 additions,
multiplications, divisions and square roots, which give the same bits on every machine.
"""

from ulna.passes.quantization.nearest import (
    arithmetic,
    functions,
    normalization,
    recurrent,
    reduction,
)

__all__ = ["arithmetic", "functions", "normalization", "recurrent", "reduction"]
