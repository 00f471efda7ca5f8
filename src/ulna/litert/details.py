"""The dictionaries in which LiteRT's API describes tensors, operators and signatures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ulna.formats.tflite import schema
from ulna.formats.tflite.file import NOT_NUMERIC, File, Tensor
from ulna.formats.tflite.unpacking import sparse_indices


def _element_type(tensor: Tensor) -> type:
    is_numeric = tensor.table.type not in (*NOT_NUMERIC, "RESOURCE")
    return tensor.dtype.type if is_numeric else np.object_


def _sparsity_details(sparsity: schema.SparsityParameters) -> dict[str, Any]:
    def level(table: schema.DimensionMetadata) -> dict[str, Any]:
        if table.format == "DENSE":
            return {"format": 0, "dense_size": table.dense_size}
        names = "array_segments", "array_indices"
        return {"format": 1} | {
            n: sparse_indices(getattr(table, n)).astype(np.int32) for n in names
        }

    return {
        "traversal_order": np.array(sparsity.traversal_order, np.int32),
        "block_map": np.array(sparsity.block_map, np.int32),
        "dim_metadata": list(map(level, sparsity.dim_metadata)),
    }


def tensor_details(
    tensor: Tensor, shape: Sequence[int], compress_zero_points: bool
) -> dict[str, Any]:
    """With `compress_zero_points`, zero points that are all equal are listed as one."""
    table, stated = tensor.table, tensor.table.quantization
    scales = np.array(stated.scale if stated else (), np.float32)
    zero_points = np.array(stated.zero_point if stated and scales.size else (), np.int32)
    is_uniform = scales.size == 1 and zero_points.size > 0
    if compress_zero_points and len(set(zero_points)) == 1:
        zero_points = zero_points[:1]
    return {
        "name": table.name,
        "index": tensor.index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(table.shape_signature or shape, np.int32),
        "dtype": _element_type(tensor),
        "quantization": (float(scales[0]), int(zero_points[0])) if is_uniform else (0.0, 0),
        "quantization_parameters": {
            "scales": scales,
            "zero_points": zero_points,
            "quantized_dimension": stated.quantized_dimension if stated and scales.size else 0,
            "block_size": getattr(stated and stated.details, "block_size", 0),
        },
        "sparsity_parameters": _sparsity_details(table.sparsity) if table.sparsity else {},
    }


def operator_details(file: File, index: int) -> dict[str, Any]:
    """The description of one operator of the first subgraph."""
    operator = file.subgraph(0).operators[index]

    def types(tensors: Sequence[int]) -> list[type]:
        return [_element_type(file.tensor(0, n)) for n in tensors if n != -1]

    return {
        "index": index,
        "op_name": file.operator_name(operator)[0],
        "inputs": np.array(operator.inputs, np.int32),
        "outputs": np.array(operator.outputs, np.int32),
        "operand_types": types(operator.inputs),
        "result_types": types(operator.outputs),
    }


def signature_tensors(signature: schema.SignatureDef) -> dict[str, dict[str, int]]:
    """Under "inputs" and "outputs": the tensor index for each name, sorted by name."""
    return {
        side: dict(sorted((entry.name, entry.tensor_index) for entry in entries))
        for side, entries in (("inputs", signature.inputs), ("outputs", signature.outputs))
    }
