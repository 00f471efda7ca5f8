"""Decide which values are written to memory, and where; each of those is one task.

Nodes are visited last to first, so all that is asked of a value is known when it is reached. A
value may be asked to appear at some place (a result, or a part of a concatenation or padding), to
be in memory for a tiled kernel, or just to be read by tasks, which may compute it on the way.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ulna.backends.codegen import control
from ulna.backends.codegen.anchor import Anchor
from ulna.backends.codegen.buffers import Buffer, BufferView, Contiguity, contiguity_after
from ulna.backends.codegen.epilogues import AnchorSource, anchor_sources
from ulna.backends.codegen.indices import MAX_INDEX_COMPLEXITY, View, index_complexity
from ulna.backends.codegen.statements import Fusion, PaddingFill, Statement
from ulna.ir.dims import Dim
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Value
from ulna.ops.control import If, Scan, While
from ulna.ops.elementwise import Bitcast, Cast, Size
from ulna.ops.indexing import ArgSort, Gather, Scatter
from ulna.ops.movement import Broadcast, Concat, Iota, Pad, Reshape, Transpose, Windows, replaced
from ulna.ops.quantized import Recenter, Table
from ulna.ops.reduction import Cumulative, Reduce

# This bounds a kernel's size, and the depth of the recursion that generates it.
_MOST_FUSED = 96


class Target(NamedTuple):
    """A place that must hold a value by `time`. If it is `private`, it is then overwritten."""

    view: BufferView
    time: int
    private: bool = False


class Reader(NamedTuple):
    """A task that reads a value through the views in `path`, and each element once or `often`."""

    fusion: Fusion
    path: tuple[Node, ...] = ()
    often: bool = False


@dataclass
class Demand:
    targets: list[Target] = field(default_factory=list)
    order: Contiguity | None = None
    readers: dict[Reader, None] = field(default_factory=dict)
    # That of the views which will share the value's memory.
    index_complexity: int = 0

    def in_memory(self, order: Contiguity) -> None:
        self.order = max(order, self.order or Contiguity.ANY)


def fuse(
    graph: Graph, arguments: Sequence[BufferView], results: Sequence[BufferView]
) -> list[Statement]:
    """The steps that compute `graph` between dense places, none of which overlap."""
    return _Fuser(graph, arguments).run(results)


class _Fuser:
    def __init__(self, graph: Graph, arguments: Sequence[BufferView]) -> None:
        self.graph = graph
        self.views = dict(zip(graph.arguments, arguments, strict=True))
        self.demands: dict[Value, Demand] = defaultdict(Demand)
        self.anchor_sources = anchor_sources(graph)
        self.along_rows = _best_along_rows(graph)
        self.aliases: list[Node] = []
        # Steps by time. Control flow is scheduled last, when its operands have their places.
        self.steps: dict[float, list[Statement]] = defaultdict(list)
        self.later: dict[float, Callable[[], list[Statement]]] = {}

    def run(self, results: Sequence[BufferView]) -> list[Statement]:
        nodes = self.graph.nodes
        for value, place in zip(self.graph.results, results, strict=True):
            self.demands[value].targets.append(Target(place, len(nodes)))
        for time, node in reversed(list(enumerate(nodes))):
            self._visit(node, time)
        arguments = set(self.graph.arguments)
        for value in [v for v in self.demands if v.data is not None or v in arguments]:
            self.views.setdefault(value, Buffer(value.type, data=value.data).view)
            self._copy(value, self.demands[value].targets)
        for node in reversed(self.aliases):
            self.views[node.output] = self.views[node.inputs[0]].through(node)
        self.steps.update({time: make() for time, make in self.later.items()})
        return [step for time in sorted(self.steps) for step in self.steps[time]]

    def _visit(self, node: Node, time: int) -> None:
        op = node.op
        if isinstance(op, If | While | Scan):
            return self._control(node, time)
        value = node.output
        demand = self.demands[value]
        if value.type.size == 0:
            self.views[value] = Buffer(value.type).view
        elif not (demand.targets or demand.readers or demand.order is not None):
            return None
        elif isinstance(op, View):
            self._view(node, demand, time)
        elif isinstance(op, Concat | Pad):
            self._assemble(node, time)
        elif isinstance(op, Scatter | ArgSort | Cumulative):
            self._alone(node, time)
        elif not demand.targets and demand.order is None and self._fusible(node, demand):
            self._fuse(node, list(demand.readers))
        else:
            self._compute(node, self._home(value, Contiguity.ANY).view, time)
        return None

    def _fusion(self, value: Value, place: BufferView, time: float) -> Fusion:
        fusion = Fusion(value, place, self.views)
        if value.type.size != 0:
            self.steps[time].append(fusion)
        return fusion

    def _compute(self, node: Node, place: BufferView, time: int) -> None:
        self._fuse(node, [Reader(self._fusion(node.output, place, time))])

    def _copy(self, value: Value, targets: Sequence[Target]) -> list[Reader]:
        return [Reader(self._fusion(value, target.view, target.time - 0.5)) for target in targets]

    def _home(self, value: Value, order: Contiguity) -> Target:
        """Give `value` a place: one of its targets if one will do. The others get copies."""
        demand = self.demands[value]
        shared = len(demand.targets) > 1 or demand.readers or demand.order is not None
        order = max(order, demand.order or Contiguity.ANY)
        plain = (t for t in demand.targets if t.view.index_complexity < MAX_INDEX_COMPLEXITY)
        suitable = (t for t in plain if t.view.order >= order and not (t.private and shared))
        home = next(suitable, None) or Target(Buffer(value.type).view, 0)
        self.views[value] = home.view
        self._copy(value, [target for target in demand.targets if target is not home])
        return home

    def _view(self, node: Node, demand: Demand, time: int) -> None:
        value, (source,) = node.output, node.inputs
        if _turns(node) and any(reader.often for reader in demand.readers):
            demand.in_memory(Contiguity.ROWS)
        paths = (sum(map(index_complexity, reader.path)) for reader in demand.readers)
        is_complex = max([demand.index_complexity, *paths]) >= MAX_INDEX_COMPLEXITY
        if is_complex:
            demand.in_memory(Contiguity.ANY)
        if demand.order is not None:
            for order in () if is_complex else Contiguity:
                if contiguity_after(node, order, source.shape, value.shape) >= demand.order:
                    below = self.demands[source]
                    below.in_memory(order)
                    below.index_complexity = max(
                        below.index_complexity, demand.index_complexity + index_complexity(node)
                    )
                    self.aliases.append(node)
                    self._copy(value, demand.targets)
                    return
            home = self._home(value, Contiguity.ANY)
            demand = Demand([home._replace(time=time)])
        if isinstance(node.op, Reshape | Transpose):
            # The operand can be written straight to where the view must appear.
            for target in list(demand.targets):
                behind = target.view.behind(node)
                if (
                    behind.order >= Contiguity.ROWS
                    and behind.index_complexity < MAX_INDEX_COMPLEXITY
                ):
                    demand.targets.remove(target)
                    self.demands[source].targets.append(target._replace(view=behind))
        self._fuse(node, [*demand.readers, *self._copy(value, demand.targets)])

    def _assemble(self, node: Node, time: int) -> None:
        op = node.op
        home = self._home(node.output, Contiguity.DENSE if isinstance(op, Pad) else Contiguity.ROWS)
        corner: tuple[Dim, ...] = (0,) * node.output.rank
        if isinstance(op, Pad):
            self.steps[time].append(PaddingFill(node, home.view))
            corner = tuple(before for before, _ in op.pads)
        for part in node.inputs:
            box = home.view.box(corner, part.shape)
            self.demands[part].targets.append(Target(box, time, home.private))
            if isinstance(op, Concat):
                corner = replaced(corner, op.axis, corner[op.axis] + part.shape[op.axis])

    def _alone(self, node: Node, time: int) -> None:
        """A kernel that has no epilogue. It may compute its operands as it reads them."""
        place = self._home(node.output, Contiguity.DENSE).view
        fusion = self._fusion(node.output, place, time)
        fusion.anchor, fusion.fused = node, {node.output}
        operands = node.inputs
        if isinstance(node.op, Scatter):
            self.demands[operands[0]].targets.append(Target(place, time, private=True))
            operands = operands[1:]
        for value in operands:
            self.demands[value].readers[Reader(fusion, (node,), often=True)] = None

    def _control(self, node: Node, time: int) -> None:
        homes = [self._home(value, Contiguity.DENSE).view for value in node.outputs]
        carried = control.carried_count(node)
        for value, home in zip(node.inputs[:carried], homes, strict=False):
            self.demands[value].targets.append(Target(home, time, private=True))
        for value in node.inputs[carried:]:
            self.demands[value].in_memory(Contiguity.DENSE)
        self.later[time] = lambda: control.steps(
            node, [self.views[value] for value in node.inputs[carried:]], homes, fuse
        )

    def _fusible(self, node: Node, demand: Demand) -> bool:
        op, value, (reader, *others) = node.op, node.output, demand.readers
        if isinstance(op, Size | Iota):
            return True
        if any(len(r.fusion.fused) >= _MOST_FUSED for r in demand.readers):
            return False
        fusion, source = reader.fusion, self.anchor_sources.get(value)
        once = not others and not reader.often
        if value in self.along_rows and any(map(_turns, reader.path)):
            return False
        if isinstance(op, Reduce):
            busy = fusion.anchor or any(isinstance(n.op, Reduce) for n in fusion.nodes)
            return once and not busy and fusion.value not in self.anchor_sources
        if source and not (once and not reader.path and self._is_epilogue(source, fusion)):
            # It belongs in another kernel's epilogue, which should end where it is narrowest.
            return source.narrowest < value.dtype.itemsize and (once or _is_cheap(node))
        return once or _is_cheap(node)

    def _is_epilogue(self, source: AnchorSource, fusion: Fusion) -> bool:
        own = self.anchor_sources.get(fusion.value)
        return own is not None and own.anchor is source.anchor

    def _fuse(self, node: Node, readers: Sequence[Reader]) -> None:
        """Let `readers` compute `node`, and so read its operands."""
        op, value = node.op, node.output
        for reader in readers:
            reader.fusion.fused.add(value)
        if isinstance(op, Anchor):
            readers[0].fusion.anchor = node
        for position, operand in enumerate(node.inputs):
            demand = self.demands[operand]
            if isinstance(op, Anchor):
                demand.in_memory(op.operand_contiguity(position))
                continue
            if isinstance(op, Table) and position:
                demand.in_memory(Contiguity.DENSE)
                continue
            in_step = (op.elementwise or isinstance(op, Table)) and operand.shape == value.shape
            often = not in_step and _repeats(node, position)
            for fusion, path, was_often in readers:
                demand.readers[
                    Reader(fusion, path if in_step else (*path, node), often or was_often)
                ] = None


def _best_along_rows(graph: Graph) -> set[Value]:
    """Values that reduce, or gather whole rows. Reading them across would undo their vectors."""
    found: set[Value] = set()
    for node in graph.nodes:
        op, operands = node.op, node.inputs
        gathers_rows = isinstance(op, Gather) and op.axis + len(operands) <= operands[0].rank
        follows = op.elementwise and any(
            x in found and x.shape == node.output.shape for x in operands
        )
        if gathers_rows or follows or isinstance(op, Reduce):
            found.add(node.output)
    return found


def _turns(node: Node) -> bool:
    """Whether `node` is a transposition that reads across the rows of its operand."""
    if not isinstance(node.op, Transpose):
        return False
    moved = [axis for axis in node.op.order if node.inputs[0].shape[axis] != 1]
    return bool(moved) and moved[-1] != max(moved)


def _repeats(node: Node, position: int) -> bool:
    """Whether `node` reads elements of an operand more than once."""
    op = node.op
    if isinstance(op, Gather) and position == 0:
        return True
    if isinstance(op, Windows):
        return op.size != op.stride
    spreads = op.elementwise or isinstance(op, Broadcast | Gather)
    return spreads and node.inputs[position].type.size != node.output.type.size


def _is_cheap(node: Node) -> bool:
    """Whether computing `node` again for each reader is better than storing it."""
    if isinstance(node.op, Cast):
        return node.inputs[0].dtype.itemsize <= node.output.dtype.itemsize
    return isinstance(node.op, Recenter | Bitcast)
