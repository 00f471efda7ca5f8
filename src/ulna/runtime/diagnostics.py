"""Relating what a backend reports, about its kernels and its errors, to the model's own layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ulna.ir.rewrite import specialize
from ulna.ops.multiply_adds import layer_multiply_adds

if TYPE_CHECKING:
    from ulna.backends.interface import Sizes
    from ulna.ir.graph import Graph
    from ulna.ir.nodes import Value
    from ulna.runtime.executing.interpreter import KernelProfile


def inputs_by_layer(graph: Graph) -> dict[int, tuple[str, ...]]:
    """For each layer, by its index, the model inputs from whose values it is computed."""
    names = list(graph.inputs)
    # Sets of inputs are bit masks.
    masks: dict[Value, int] = {value: 1 << n for n, value in enumerate(graph.inputs.values())}
    by_layer: dict[int, int] = defaultdict(int)
    for node in graph.nodes:
        mask = 0
        for value in node.inputs:
            mask |= masks.get(value, 0)
        masks.update(dict.fromkeys(node.outputs, mask))
        for layer in node.origin:
            by_layer[layer.index] |= mask
    decoded = {
        mask: tuple(name for n, name in enumerate(names) if mask >> n & 1)
        for mask in set(by_layer.values())
    }
    return {index: decoded[mask] for index, mask in by_layer.items()}


def with_layer_counts(
    kernels: Sequence[KernelProfile], graph: Graph, sizes: Sizes
) -> list[KernelProfile]:
    """`kernels`, with the multiply-adds of the graph's layers divided among them.

    A backend counts what it executes, which is less under Winograd's algorithm, more where an
    operand is padded, and nothing for a product that it lowers to a reduction. Its count stands
    only for layers whose work depends on the data.
    """
    counts = layer_multiply_adds(specialize(graph, sizes) if sizes else graph)
    gemms, others = defaultdict(list), defaultdict(list)
    for n, kernel in enumerate(kernels):
        for layer in kernel.gemm_layers if kernel.executed_multiply_adds else ():
            gemms[layer.index].append(n)
        for layer in kernel.layers:
            others[layer.index].append(n)
    totals = [0] * len(kernels)
    for index, count in counts.items():
        if count and (owners := gemms.get(index)):
            executed = sum(kernels[n].executed_multiply_adds for n in owners)
            shares = [count * kernels[n].executed_multiply_adds // executed for n in owners]
            shares[-1] += count - sum(shares)
            for n, share in zip(owners, shares, strict=True):
                totals[n] += share
        elif count and (owners := others.get(index)):
            totals[max(owners, key=lambda n: kernels[n].seconds)] += count
    return [
        kernel._replace(
            multiply_adds=total
            if any(counts.get(layer.index) for layer in kernel.gemm_layers)
            else total + kernel.executed_multiply_adds
        )
        for kernel, total in zip(kernels, totals, strict=True)
    ]
