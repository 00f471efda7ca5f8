"""The lowerings for `rounding="reference"`, which are bit-exact with LiteRT's reference kernels.

They round where LiteRT does, and compute each scale factor in float32 or float64 as it does. A case
for which LiteRT has no kernel falls through to the lowerings of nearest rounding.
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
