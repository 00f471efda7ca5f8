"""Rewrites for this backend alone: tiled operators, packed weights, and storage types."""

from __future__ import annotations

from collections.abc import Hashable

from ulna.backends.codegen.packing import with_weights_packed
from ulna.backends.codegen.scatters import may_sum_many
from ulna.backends.cpu.attention.cache_copy import lower_carry_cache
from ulna.backends.cpu.attention.lowering import lower_attention
from ulna.backends.cpu.gemm.algorithms import all_algorithms
from ulna.backends.cpu.gemm.problem import problem_of
from ulna.backends.cpu.gemm.schedule import rank_algorithms
from ulna.backends.cpu.lowering.column_reductions import lower_column_reduction
from ulna.backends.cpu.lowering.lookups import lower_lookup
from ulna.backends.cpu.lowering.rescales import lower_rescale
from ulna.backends.cpu.lowering.storage_types import choose_storage_types
from ulna.backends.cpu.machine import Machine
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value, as_tuple
from ulna.ir.rewrite import Replacement, Uses, map_parameters, parameters, rewrite, with_operands
from ulna.ir.types import FLOAT64
from ulna.ops.contraction import Conv, MatMul
from ulna.ops.elementwise import cast
from ulna.ops.movement import full


def lower_for_cpu(graph: Graph, machine: Machine) -> Graph:
    # Layers that share their weights, as ALBERT's do, are packed once.
    lowered: dict[Hashable, Graph] = {}

    def lower_once(node: Node, uses: Uses) -> Replacement:
        if (key := _weights_key(node)) in lowered:
            return _applied(lowered[key], node.inputs[0])
        if (results := lower(node)) and key:
            lowered[key] = Graph.between(node.inputs[:1], as_tuple(results))
        return results

    def lower(node: Node) -> Replacement:
        if parameters(node.op, Graph):
            op = map_parameters(node.op, Graph, lambda body: lower_for_cpu(body, machine))
            return with_operands(node, node.inputs, op).outputs
        result = (
            _lower_gemm(node, machine)
            or lower_lookup(node, machine)
            or lower_attention(node, machine)
            or lower_carry_cache(node)
            or lower_column_reduction(node)
            or lower_rescale(node)
            or _scatter_in_float64(node)
        )
        return result and with_weights_packed(node, result)

    return choose_storage_types(rewrite(graph, lower_once))


def _weights_key(node: Node) -> Hashable:
    """Equal for products of equal types whose weights are the same memory. None for other nodes."""
    if not isinstance(node.op, Conv | MatMul) or node.inputs[0].data is not None:
        return None
    x, *weights = node.inputs
    arrays = [value.data for value in weights if value.data is not None]
    if len(arrays) < len(weights):
        return None
    places = ((data.ctypes.data, data.strides) for data in arrays)
    return node.op, x.type, *(value.type for value in weights), *places


def _applied(graph: Graph, x: Value) -> Replacement:
    """Unlike with `inline`, the new nodes get the origin of the node that they replace."""
    new = {graph.arguments[0]: x}
    for node in graph.nodes:
        copy = with_operands(node, [new.get(value, value) for value in node.inputs])
        new.update(zip(node.outputs, copy.outputs, strict=True))
    return [new.get(value, value) for value in graph.results]


def _lower_gemm(node: Node, machine: Machine) -> Value | None:
    """A convolution or matrix product, by the fastest algorithm that accepts its weights."""
    if (problem := problem_of(node)) is None:
        return None
    if problem.x.type.size == 0 or node.output.type.size == 0:
        return full(problem.shape, problem.bias or 0, problem.accumulator)
    candidates = rank_algorithms(all_algorithms(), problem, machine)
    return next(filter(None, (candidate.lower(problem, machine) for candidate in candidates)))


def _scatter_in_float64(node: Node) -> Value | None:
    """Sums that are kept in memory cannot be blocked, so long ones are made in a wider type."""
    if not may_sum_many(node):
        return None
    x, updates, *indices = node.inputs
    return cast(node.op(cast(x, FLOAT64), cast(updates, FLOAT64), *indices), x.dtype)
