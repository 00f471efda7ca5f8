"""A decoder's float32 weights are kept in 16 bits, where that loses nothing.

Most decoders were trained in float16 or bfloat16, and only widened by their exporter. A step of one
token waits for memory, so half the bytes make it twice as fast. A long prompt is a fifth slower,
which is why other models' weights are left alone.
"""

from __future__ import annotations

import numpy as np

from ulna.backends.codegen.indices import View
from ulna.backends.cpu.gemm.blocks.operators import keeps_blocks
from ulna.backends.cpu.machine import Machine
from ulna.ir.dims import Dim, Expr, product
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value, constant
from ulna.ir.rewrite import Replacement, Uses, rewrite
from ulna.ir.types import FLOAT16, FLOAT32, UINT8, UINT16, UINT32, Array
from ulna.ops.attention import Attention, WindowedAttention
from ulna.ops.contraction import MatMul
from ulna.ops.gguf import GgufProduct


def narrow_decoder_weights(graph: Graph, machine: Machine) -> Graph:
    token_counts, core = _token_counts(graph), machine.core
    # These options store all weights in 16 bits already.
    has_narrow_products = machine.allows_float16 or machine.isa.bfloat16_dot()
    if not token_counts or has_narrow_products or not machine.isa.converts_float16:
        return graph

    def narrow(node: Node, uses: Uses) -> Replacement:
        if node.op != MatMul() or any(value.data is None for value in node.inputs[1:]):
            return None
        x, weights, *bias = node.inputs
        rows = product(x.shape[:-1])
        is_few = isinstance(rows, Expr) or rows <= core.huge_memory_bound_rows
        if not (is_few and rows in token_counts and weights.rank == 2 and x.dtype == FLOAT32):
            return None
        assert weights.data is not None
        if weights.data.nbytes < core.min_narrowed_bytes or not (
            exact := _in_16_bits(weights.data.T)
        ):
            return None
        narrowed = GgufProduct(exact[0]).apply([x, constant(exact[1].view(UINT8)), *bias])
        return narrowed.output if keeps_blocks(narrowed) else None

    return rewrite(graph, narrow)


def _token_counts(graph: Graph) -> set[Dim]:
    """The numbers of query rows that attend to a KV cache, which is an argument or a result."""
    ends = {*graph.arguments, *graph.results}

    def is_cache(x: Value) -> bool:
        while x not in ends and x.node and isinstance(x.node.op, View):
            x = x.node.inputs[0]
        return x in ends

    nodes = (node for node in graph.nodes if isinstance(node.op, Attention | WindowedAttention))
    return {
        node.output.shape[0] * node.output.shape[2] for node in nodes if is_cache(node.inputs[1])
    }


def _in_16_bits(matrix: Array) -> tuple[str, Array] | None:
    """The name of a GGUF float format that holds `matrix` exactly, and its rows in that format."""
    bits = matrix.view(UINT32)
    # The first row settles most cases, at little cost.
    if not any((part & 0xFFFF).any() for part in (bits[0], bits)):
        return "bf16", (bits >> 16).astype(UINT16, order="C")
    with np.errstate(over="ignore"):
        if np.array_equal(matrix[0].astype(FLOAT16), matrix[0]):
            halves = matrix.astype(FLOAT16)
            return ("f16", np.ascontiguousarray(halves)) if np.array_equal(halves, matrix) else None
    return None
