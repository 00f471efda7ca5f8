"""A converter for each operator, one file for each family.

`BUILTINS` and `CUSTOM` hold them all, by the names that files use.
"""

from ulna.formats.tflite.call import BUILTINS, CUSTOM
from ulna.formats.tflite.operators import (  # noqa: F401
    elementwise,
    layers,
    mediapipe,
    movement,
    reduction,
)

__all__ = ["BUILTINS", "CUSTOM"]
