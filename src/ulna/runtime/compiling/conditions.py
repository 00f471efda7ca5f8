"""The conditions on sizes under which generic code is right, and simplifying a graph by them."""

from __future__ import annotations

from collections.abc import Iterable

from ulna.ir.conditions import Condition
from ulna.ir.dims import Atom, Call, Dim, Expr, as_atom, bounds, substitute
from ulna.ir.graph import Graph
from ulna.ir.rewrite import specialize
from ulna.runtime.compiling.contents import all_nodes

# Substituting one equation can reveal another, but a few rounds find nearly all.
_ROUNDS = 8


def conditions_of(graph: Graph) -> set[Condition]:
    """What the type rules assumed, and that no size is negative."""
    nodes = list(all_nodes(graph))
    dims = {dim for node in nodes for value in node.outputs for dim in value.shape}
    signs = {Condition(dim, False) for dim in dims if isinstance(dim, Expr) and bounds(dim)[0] < 0}
    return signs.union(*(node.conditions for node in nodes))


def solve(graph: Graph) -> tuple[Graph, set[Condition]]:
    """`graph` with its equations substituted in, and the conditions under which it is the same."""
    singles = _single_places(graph)
    assumed = {Condition(Expr({(atom,): 1}, -1), True) for atom in singles}
    if singles:
        graph = specialize(graph, dict.fromkeys(singles, 1))
    for _ in range(_ROUNDS):
        new = conditions_of(graph) - assumed
        assumed |= new
        solutions = _solutions(expr for expr, exact in new if exact)
        if not solutions:
            break
        graph = specialize(graph, solutions)
    return graph, assumed | conditions_of(graph)


def _single_places(graph: Graph) -> set[Atom]:
    """Sizes such as that of `x[-1:]`. Unless `x` is empty they are 1, and so may broadcast."""
    atoms = {as_atom(dim) for node in all_nodes(graph) for v in node.outputs for dim in v.shape}
    return {a for a in atoms if isinstance(a, Call) and a.function == "min" and a.high == 1}


def _solutions(zeros: Iterable[Expr]) -> dict[Atom, Dim]:
    solved: dict[Atom, Dim] = {}
    # A short equation often settles the long ones that were built on it.
    for zero in sorted(zeros, key=lambda zero: (len(text := repr(zero)), text)):
        if solution := _isolate(substitute(zero, solved)):
            solved = {atom: substitute(dim, solution) for atom, dim in solved.items()} | solution
    return solved


def _isolate(zero: Dim) -> dict[Atom, Dim]:
    """The most complicated atom that `zero == 0` can be solved for, with its value."""
    if not isinstance(zero, Expr):
        return {}
    alone = [(m[0], factor) for m, factor in zero.terms.items() if len(m) == 1]
    for atom, factor in sorted(alone, key=lambda term: _complexity(term[0]), reverse=True):
        rest = zero - atom.expr * factor
        value = -rest // factor
        divides = value * factor == -rest
        # A call may be replaced by its own arguments, but no atom by a formula that contains it.
        independent = substitute(value, {atom: 0}) == value
        if divides and independent and (isinstance(atom, Call) or not _has_calls(value)):
            return {atom: value}
    return {}


def _complexity(atom: Atom) -> tuple[bool, int, str]:
    return isinstance(atom, Call), len(atom.key), atom.key


def _has_calls(dim: Dim) -> bool:
    return isinstance(dim, Expr) and any(isinstance(a, Call) for m in dim.terms for a in m)
