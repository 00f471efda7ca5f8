"""Decodes constants that are bit-packed, sparse or block-quantized."""

from __future__ import annotations

import math

import numpy as np

from ulna.flatbuffers import Table, damaged
from ulna.formats.tflite import schema
from ulna.ir.nodes import Value, constant
from ulna.ir.types import INT64, Array, DType
from ulna.limits import check_array
from ulna.ops.blocks import DecodeBlocks


def unpack(raw: Array, dtype: DType, bits: int, count: int) -> Array:
    """The first `count` elements in `raw`. Sub-byte elements are packed from the low bits up."""
    needed = -(-count * bits // 8)
    if raw.size < needed:
        raise damaged(f"{count} elements need {needed} bytes, and their buffer has {raw.size}")
    if dtype.kind == "b":
        return np.asarray(raw[:needed] != 0)
    if bits >= 8:
        return np.require(raw[:needed].view(dtype), requirements="A")
    at_top = raw[:needed, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return np.asarray(at_top.view(dtype) >> (8 - bits)).ravel()[:count]


def sparse_positions(sparsity: schema.SparsityParameters, shape: tuple[int, ...]) -> Array:
    """Where each stored element belongs in the flattened dense tensor."""
    order, blocked, levels = sparsity.traversal_order, sparsity.block_map, sparsity.dim_metadata
    rank = len(shape)
    # A few bytes can describe a sparse tensor of any size.
    check_array(shape, INT64.itemsize)
    ordered = sorted(order) == list(range(rank + len(blocked))) and len(levels) == len(order)
    if not ordered or len(set(blocked) & set(range(rank))) != len(blocked):
        raise damaged("a sparse tensor's traversal order does not fit its shape")
    extents, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for n, axis in enumerate(blocked):
        block = levels[order.index(rank + n)].dense_size
        if block < 1 or shape[axis] % block:
            raise damaged(f"blocks of {block} do not divide a sparse tensor of {list(shape)}")
        extents.append(block)
        strides.append(strides[axis])
        extents[axis] //= block
        strides[axis] *= block
    positions: Array = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.format == "DENSE":
            positions = (positions[:, None] + np.arange(extents[axis]) * strides[axis]).ravel()
            continue
        segments, indices = (
            sparse_indices(level.array_segments),
            sparse_indices(level.array_indices),
        )
        counts = np.diff(segments)
        fits = counts.size == positions.size and counts.sum() == indices.size
        fits = fits and np.all((counts >= 0) & (counts <= extents[axis]))
        if not fits or np.any((indices < 0) | (indices >= extents[axis])):
            raise damaged("a sparse tensor's indices do not fit its shape")
        positions = np.repeat(positions, counts) + indices * strides[axis]
    return positions


def sparse_indices(vector: Table | None) -> Array:
    if not isinstance(vector, schema.Int32Vector | schema.Uint16Vector | schema.Uint8Vector):
        raise damaged("a sparse tensor lacks its indices")
    return vector.values.astype(np.int64)


def dequantize_blocks(stored: Array, scales: Array, zero_points: Array | None, block: int) -> Value:
    """The float32 numbers of a tensor that has a scale for each `block` elements of its rows."""
    if block < 1 or not stored.ndim or stored.shape[-1] % block:
        raise damaged(f"blocks of {block} do not divide a tensor of {list(stored.shape)}")
    count, shape = stored.size // block, (*stored.shape[:-1], stored.shape[-1] // block)
    zero_points = np.zeros(count, np.int8) if zero_points is None else zero_points
    if scales.size != count or zero_points.size != count:
        raise damaged(f"{count} blocks need as many scales and zero points")
    parameters = (constant(x.reshape(shape)) for x in (scales, zero_points))
    return DecodeBlocks(stored.ndim - 1, block)(constant(stored), *parameters)
