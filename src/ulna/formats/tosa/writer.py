"""Writing any graph as a `.tosa` file: optimize, map to TOSA's operators, serialize."""

from __future__ import annotations

from ulna.errors import UnsupportedError
from ulna.ir.graph import Graph
from ulna.options import Options
from ulna.passes.optimizer import Optimizer
from ulna.passes.pipeline import Purpose, canonicalize, lower
from ulna.tosa.mapping import RULES, map_graph, refusals
from ulna.tosa.mapping.complex import without_complex_numbers
from ulna.tosa.mapping.lowerings import LOWERINGS
from ulna.tosa.serialize import serialize


def write_graph(graph: Graph) -> tuple[bytes, dict[str, list[str]]]:
    optimizer = Optimizer(Options(rounding="reference"))
    graph = canonicalize(without_complex_numbers(graph), optimizer, Purpose.EXPORT)
    mapped = map_graph(lower(graph, optimizer, lambda node: type(node.op) in RULES, LOWERINGS))
    found = list(refusals(mapped))
    reasons: dict[str, str] = {}
    # A node that belongs to no layer, such as a random generator's state, exists only for one that
    # does. So it is reported only if no layer is.
    for node, reason in [pair for pair in found if pair[0].origin] or found:
        names = [f"{layer.name!r} ({layer.operator})" for layer in node.origin]
        for name in names or [f"a tensor of {node.outputs[0].type}"]:
            reasons.setdefault(name, reason)
    if reasons:
        listed = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
        raise UnsupportedError(f"TOSA cannot express these layers:{listed}")
    return serialize(mapped)
