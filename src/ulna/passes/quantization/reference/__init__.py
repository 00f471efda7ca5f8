"""The forms of `rounding="reference"`, which give the bits of LiteRT's reference kernels.

They follow LiteRT in where it rounds, and in whether it works a factor out in float32 or float64.
What LiteRT has no kernel for is left to the nearest forms.
"""

from ulna.passes.quantization.reference import (
    arithmetic,
    functions,
    normalization,
    recurrent,
    reduction,
    resize,
)

__all__ = ["arithmetic", "functions", "normalization", "recurrent", "reduction", "resize"]
