"""A file's tensors and signatures by their indices, in the words of LiteRT's Python API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.formats.tflite import schema
from ulna.formats.tflite.file import NOT_NUMERIC, File, Tensor


def tensor_details(tensor: Tensor, index: int, shape: Sequence[int]) -> dict[str, Any]:
    table, stated = tensor.table, tensor.table.quantization
    scales = np.array(stated.scale if stated else (), np.float32)
    zero_points = np.array(stated.zero_point if stated and scales.size else (), np.int32)
    is_uniform = scales.size == 1 and zero_points.size > 0
    is_numeric = table.type not in (*NOT_NUMERIC, "RESOURCE")
    return {
        "name": table.name,
        "index": index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(table.shape_signature or shape, np.int32),
        "dtype": tensor.dtype.type if is_numeric else np.object_,
        "quantization": (float(scales[0]), int(zero_points[0])) if is_uniform else (0.0, 0),
        "quantization_parameters": {
            "scales": scales,
            "zero_points": zero_points,
            "quantized_dimension": stated.quantized_dimension if stated and scales.size else 0,
            "block_size": getattr(stated and stated.details, "block_size", 0),
        },
        "sparsity_parameters": {},
    }


def operator_details(file: File, subgraph: int) -> list[dict[str, Any]]:
    return [
        {
            "index": index,
            "op_name": file.operator_name(operator)[0],
            "inputs": np.array(operator.inputs, np.int32),
            "outputs": np.array(operator.outputs, np.int32),
        }
        for index, operator in enumerate(file.subgraph(subgraph).operators)
    ]


def signature_ends(signature: schema.SignatureDef) -> dict[str, dict[str, int]]:
    """The indices of the "inputs" and of the "outputs", under the signature's names in order."""
    return {
        side: dict(sorted((end.name, end.tensor_index) for end in ends))
        for side, ends in (("inputs", signature.inputs), ("outputs", signature.outputs))
    }
