"""A converter for each operator, one file for each family.

`BUILTINS` and `CUSTOM` hold them all, by the names that files use.
"""

from ulna.formats.tflite.operators import (  # noqa: F401
    control,
    detection,
    elementwise,
    hashing,
    indexing,
    layers,
    mediapipe,
    movement,
    quantizer,
    random,
    recurrent,
    reduction,
    spectral,
    stablehlo,
    variables,
)
from ulna.formats.tflite.registry import BUILTINS, CUSTOM, converter_for

__all__ = ["BUILTINS", "CUSTOM", "converter_for"]
