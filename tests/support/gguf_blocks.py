"""Random weights in GGUF's block formats, with their values according to the `gguf` package."""

import gguf
import numpy as np

from ulna.ops.gguf import FORMATS

STORED_FORMATS = [name for name in FORMATS if name not in ("q8_1", "mxfp4")]


def random_blocks(name, rows, columns, rng):
    """Random bytes in the format `name` whose numbers are moderate, and those numbers."""
    kind = gguf.GGMLQuantizationType[name.upper()]
    numbers, size = gguf.GGML_QUANT_SIZES[kind]
    needed = rows * columns // numbers
    blocks = rng.integers(0, 256, (40 * needed, size), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind)
    moderate = np.abs(values).max(1) < 100
    return blocks[moderate][:needed].reshape(rows, -1), values[moderate][:needed].reshape(rows, -1)
