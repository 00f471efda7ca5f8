"""Einsum, and operators on whole matrices."""

from __future__ import annotations

from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import MICROSOFT, operator
from ulna.ir.conditions import require
from ulna.ir.nodes import Value
from ulna.ir.types import INT64
from ulna.ops.activations import SquaredDifference
from ulna.ops.einsum import Einsum
from ulna.ops.elementwise import cast, equal, unary, where
from ulna.ops.indexing import take
from ulna.ops.known import sizes_in
from ulna.ops.linear_algebra import Determinant, GroupedMatMul, Inverse
from ulna.ops.movement import iota, move_axis, reshape
from ulna.ops.reduction import reduce


@operator("Einsum")
def _einsum(node: OnnxNode) -> Value:
    return Einsum(node.text("equation"))(*node.inputs)


@operator("CDist", domain=MICROSOFT)
def _distances(node: OnnxNode) -> Value:
    a, b = node.input(0), node.input(1)
    require(a.rank == b.rank == 2, "it needs two matrices")
    squares = reduce("add", SquaredDifference()(a[:, None], b), [2], keep=False)
    is_root = node.mapped("metric", {"euclidean": True, "sqeuclidean": False}, "sqeuclidean")
    return unary("sqrt", squares) if is_root else squares


@operator("Inverse", domain=MICROSOFT)
def _inverse(node: OnnxNode) -> Value:
    return Inverse()(node.input(0))


@operator("Det")
def _det(node: OnnxNode) -> Value:
    return Determinant()(node.input(0))


def _diagonals(x: Value) -> Value:
    """For each element of a matrix, its column minus its row."""
    require(x.rank >= 2, "it needs two axes")
    return iota(x.shape[-1]) - iota(x.shape[-2], INT64, 1)


@operator("Trilu")
def _trilu(node: OnnxNode) -> Value:
    x, offset = node.input(0), node.optional(1)
    edge = 0 if offset is None else reshape(offset, ())
    return where(_diagonals(x) >= edge if node.flag("upper", True) else _diagonals(x) <= edge, x, 0)


@operator("EyeLike")
def _eye_like(node: OnnxNode) -> Value:
    x = node.input(0)
    require(x.rank == 2, "it needs a matrix")
    return cast(equal(_diagonals(x), node.integer("k", 0)), node.dtype("dtype", x.dtype))


@operator("OneHot")
def _one_hot(node: OnnxNode) -> Value:
    indices, values = cast(node.input(0), INT64), reshape(node.input(2), [2])
    (depth,) = sizes_in(reshape(cast(node.input(1), INT64), ()), 0)
    if node.opset >= 11:
        indices = where(indices < 0, indices + depth, indices)
    hot = where(equal(indices[..., None], iota(depth)), values[1], values[0])
    return move_axis(hot, -1, node.integer("axis", -1))


@operator("GroupedMatMul")
def _grouped_mat_mul(node: OnnxNode) -> Value:
    weights, groups, bias = node.input(1), node.input(2), node.optional(3)
    weights = move_axis(weights, -1, -2) if node.flag("transB") else weights
    products = GroupedMatMul()(node.input(0), weights, groups)
    return products if bias is None else products + take(bias, groups, 0)
