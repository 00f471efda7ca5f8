"""Dumping each layer's outputs, as Arm NN's debug lines or as .npy files."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from ulna.ir.nodes import Layer
from ulna.ir.types import Array
from ulna.tools.numpy_files import as_file_name, write_npy


def json_numbers(item: Any, digits: int = 9) -> Any:
    """Nested lists of numbers, made valid for JSON: NaN and the infinities become strings."""
    if isinstance(item, list):
        return [json_numbers(part, digits) for part in item]
    if isinstance(item, complex):
        return json_numbers([item.real, item.imag], digits)
    if isinstance(item, float):
        return float(f"{item:.{digits}g}") if math.isfinite(item) else json.dumps(item)
    return int(item)


def debug_line(layer: Layer, slot: int, array: Array) -> str:
    """A JSON line as Arm NN prints it: floats to six digits, quantized values as stored."""
    ordered = array.size and array.dtype.kind != "c"
    with np.errstate(invalid="ignore"):
        ends = json_numbers([array.min().item(), array.max().item()], 6) if ordered else [None] * 2
    fields = {
        "layerGuid": layer.index,
        "layerName": layer.name,
        "outputSlot": slot,
        "shape": array.shape,
        "min": ends[0],
        "max": ends[1],
        "data": json_numbers(array.tolist(), 6),
    }
    return f"{{ {json.dumps(fields)[1:-1]} }}"


def write_layer_output(folder: Path, layer: Layer, slot: int, array: Array) -> None:
    """Write a .npy file. The layer's index and the slot make its name unique."""
    write_npy(folder / f"{layer.index:04}_{as_file_name(layer.name)}_{slot}.npy", array)
