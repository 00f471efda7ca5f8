"""Operators that hold subgraphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ulna.errors import UnsupportedError
from ulna.formats.pt2.operands import converted
from ulna.formats.pt2.program import Body
from ulna.formats.pt2.registry import Scalar, Site, operator
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value
from ulna.ir.types import BOOL
from ulna.ops.closures import closed
from ulna.ops.control import If, While
from ulna.ops.host import collect_definitions
from ulna.ops.movement import reshape


def _is_variable(operand: Any) -> bool:
    return isinstance(operand, Value) and operand.data is None


def _subgraph(site: Site, body: Body, operands: Sequence[Any], variables: Sequence[int]) -> Graph:
    """`body` as a graph of the operands at the positions `variables`. The rest are built in."""
    given = [Value(x.type) if n in variables else x for n, x in enumerate(operands)]
    with collect_definitions() as definitions:
        results = site.inline(body, given, is_conditional=True)
    if definitions or not all(isinstance(result, Value) for result in results):
        raise UnsupportedError("its subgraphs may give only tensors, of sizes that no data decides")
    return closed([given[n] for n in variables], results)


@operator("higher_order.cond")
def _cond(
    site: Site, flag: Scalar, then: Body, otherwise: Body, operands: Sequence[Any]
) -> Sequence[Value]:
    variables = [n for n, x in enumerate(operands) if _is_variable(x)]
    first, second = (_subgraph(site, body, operands, variables) for body in (then, otherwise))
    if [x.type for x in first.results] != [x.type for x in second.results]:
        raise UnsupportedError("its branches must give tensors of the same shapes")
    arguments = [reshape(converted(flag, BOOL), ()), *(operands[n] for n in variables)]
    return If(first, second).apply(arguments).outputs


@operator("higher_order.while_loop")
def _while_loop(
    site: Site, condition: Body, body: Body, carried: Sequence[Any], others: Sequence[Any]
) -> Sequence[Value]:
    if not all(isinstance(x, Value) for x in carried):
        raise UnsupportedError("it may carry only tensors")
    operands = [*carried, *others]
    variables = [n for n, x in enumerate(operands) if n < len(carried) or _is_variable(x)]
    op = While(*(_subgraph(site, each, operands, variables) for each in (condition, body)))
    return op.apply([operands[n] for n in variables]).outputs


@operator("higher_order.wrap_with_set_grad_enabled")
def _without_gradients(site: Site, enabled: bool, body: Body, *operands: Any) -> list[Any]:
    return site.inline(body, operands)


@operator("higher_order.wrap_with_autocast")
def _autocast(
    site: Site, device: Any, dtype: Any, enabled: bool, cached: Any, body: Body, *operands: Any
) -> list[Any]:
    if enabled:
        raise UnsupportedError(
            "its casts are not in the graph until run_decompositions() is called"
        )
    return site.inline(body, operands)
