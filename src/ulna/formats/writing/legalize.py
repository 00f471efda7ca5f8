"""Legalization: rewrite a graph until each node is an operator of a file format.

Each node is translated directly if possible. If not, the first of these that applies is used:

1. A quantized node is computed in floats, between a dequantization and a quantization.
2. A node that lacks a kernel for its type is computed in a wider one.
3. The node is expanded or decomposed into other operators.

The resulting nodes are then legalized in turn. Whatever is left is listed in one error.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ulna.builder.operands import folded
from ulna.errors import UnsupportedError
from ulna.formats.writing.ends import with_quantized_arguments
from ulna.formats.writing.operators import FileOp, FinalRefusalError, NoKernelError
from ulna.formats.writing.refusals import Refusals
from ulna.formats.writing.sizes import Sizes, SizeVector
from ulna.ir.dims import Expr, is_static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Op, Value, as_tuple, origin, sort_nodes
from ulna.ir.rewrite import Replacement, parameters
from ulna.ir.types import BOOL, FLOAT32, INT32, INT64, UINT32, DType, TensorType, is_half
from ulna.ops.elementwise import Bitcast, Cast, Select, Size, cast
from ulna.ops.host import DefineSizes, HostOp
from ulna.ops.movement import Broadcast, Reshape, Transpose, reshape
from ulna.ops.placeholders import StandIn
from ulna.ops.quantized import Convert, RawIntegers, dequantize, quantize
from ulna.options import Options
from ulna.passes.drop_identities import drop_neutral_parameters, drop_same_type
from ulna.passes.merge_casts import merge_casts
from ulna.passes.merge_movement import merge_reshapes, merge_transposes
from ulna.passes.optimizer import Optimizer
from ulna.passes.pipeline import Purpose, canonicalize
from ulna.tosa.mapping.complex import without_complex_numbers

# These wait for a second round, so that the ones that translations make can be merged first. Sizes
# wait too, since the tensors that they are read from must be the final ones.
_SECOND_ROUND = (Reshape, Transpose, Convert, Cast, SizeVector, DefineSizes)
_MERGES = (drop_same_type, drop_neutral_parameters, merge_reshapes, merge_transposes, merge_casts)
# A broadcast constant of more elements than this is smaller as an operator.
_LARGEST_FOLDED_BROADCAST = 1 << 12


@dataclass(frozen=True)
class Target:
    """A file format, as the legalizer sees it.

    `translate` gives a node in the format's operators, and `expand` is the fallback that gives it
    in other operators of Ulna's. Both decline as `Translations` do. `check_type` raises an
    `UnsupportedError` for a tensor that a file cannot hold. `prepare` and `finish` rewrite each
    graph and body before and after it is legalized. `shape_of` makes the operator that gives a
    tensor's shape as `size_dtype`. A format without one needs static shapes, and is legalized in
    one round with all its constants folded.
    """

    name: str
    translate: Callable[[Node], Replacement]
    check_type: Callable[[TensorType], object]
    expand: Callable[[Node], Replacement] = lambda node: None
    prepare: Callable[[Graph], Graph] = lambda graph: graph
    finish: Callable[[Graph], Graph] = lambda graph: graph
    shape_of: Callable[[Value], Value] | None = None
    size_dtype: DType = INT32
    has_state: bool = False


def canonical(graph: Graph) -> Graph:
    """The graph that a format with quantized operators of its own starts from."""
    graph = with_quantized_arguments(without_complex_numbers(graph))
    return canonicalize(graph, Optimizer(Options()), Purpose.EXPORT)


def legalize(graph: Graph, target: Target) -> Graph:
    """A canonical graph as `FileOp` nodes. One error lists all that `target` cannot express."""
    dynamic = {n: list(v.shape) for n, v in graph.inputs.items() if not is_static(v.shape)}
    if dynamic and target.shape_of is None:
        raise UnsupportedError(f"{target.name} needs fixed shapes; give input_shapes for {dynamic}")
    refusals = Refusals(target.name)
    for state in () if target.has_state else graph.states:
        if state.name not in graph.random_states:
            why = "a file keeps no state; with state=explicit, it is an input and an output"
            refusals.add(f"the state {state.name!r}", why)
    for name, value in (*graph.inputs.items(), *graph.outputs.items()):
        try:
            target.check_type(value.type)
        except UnsupportedError as error:
            refusals.add(f"the tensor {name!r}", error)
    legal, _ = _legalize(graph, target, refusals, is_body=False)
    refusals.check(f"Fixed shapes may help: give input_shapes for {dynamic}" if dynamic else "")
    return legal


def _legalize(
    graph: Graph, target: Target, refusals: Refusals, is_body: bool
) -> tuple[Graph, Sizes | None]:
    graph = target.prepare(graph)
    if target.shape_of:
        graph = _Legalizer(target, refusals, _SECOND_ROUND, is_body).run(graph)
        graph = Optimizer(Options()).simplify(graph, _MERGES, sweeps=2)
    legalizer = _Legalizer(target, refusals, (), is_body)
    graph = dataclasses.replace(legalizer.run(graph), definitions=())
    return target.finish(graph), legalizer.sizes


class _Legalizer:
    """One round over one graph. It leaves the operators in `postponed` as they are."""

    def __init__(
        self, target: Target, refusals: Refusals, postponed: tuple[type[Op], ...], is_body: bool
    ) -> None:
        self.target, self.refusals, self.postponed = target, refusals, postponed
        self.sizes: Sizes | None = None
        if target.shape_of and not postponed:
            self.sizes = Sizes(target.shape_of, target.size_dtype, self._legalized, is_body)
        self._done: set[Value] = set()

    def run(self, graph: Graph) -> Graph:
        self._accept(graph.arguments)
        new = self._visit_all(graph.nodes)
        return dataclasses.replace(
            graph,
            outputs={name: new.get(value, value) for name, value in graph.outputs.items()},
            states=tuple(s._replace(next=new.get(s.next, s.next)) for s in graph.states),
            definitions=tuple(new.get(value, value) for value in graph.definitions),
            tensors={},
        )

    def _accept(self, values: Sequence[Value]) -> Sequence[Value]:
        self._done.update(values)
        if self.sizes:
            self.sizes.notice(values)
        return values

    def _visit_all(self, nodes: Iterable[Node]) -> dict[Value, Value]:
        new: dict[Value, Value] = {}
        for node in nodes:
            with origin(*node.origin):
                operands = [new.get(value, value) for value in node.inputs]
                copy = Node(node.op, operands, [value.type for value in node.outputs])
                new.update(zip(node.outputs, self._visit(copy), strict=True))
        return new

    def _legalized(self, value: Value) -> Value:
        return self._visit_all(sort_nodes([value], self._done)).get(value, value)

    def _visit(self, node: Node) -> Sequence[Value]:
        try:
            if isinstance(node.op, FileOp):
                return self._accept(self._with_legal_bodies(node.op, node))
            if self._is_foldable(node):
                return [folded(value) for value in node.outputs]
            if isinstance(node.op, self.postponed):
                return self._accept(node.outputs)
            parts = as_tuple(self._parts(node))
        except UnsupportedError as error:
            self.refusals.add_node(node, error)
            types = tuple(value.type for value in node.outputs)
            return self._accept(FileOp("", {}, types).apply(node.inputs).outputs)
        new = self._visit_all(sort_nodes(parts, self._done))
        return [new.get(value, value) for value in parts]

    def _with_legal_bodies(self, op: FileOp, node: Node) -> Sequence[Value]:
        """Legalize the bodies, and pass in the dynamic dimensions that they need."""
        if not op.bodies or not self.sizes:
            return node.outputs
        legal = [_legalize(body, self.target, self.refusals, is_body=True) for body in op.bodies]
        symbols = list({symbol: None for _, sizes in legal if sizes for symbol in sizes.captured})
        bodies = tuple(
            Graph.between([*body.arguments, *map(sizes.argument, symbols)], body.results)
            for body, sizes in legal
            if sizes
        )
        operands = [*node.inputs, *(self.sizes.vector((symbol.expr,)) for symbol in symbols)]
        return dataclasses.replace(op, bodies=bodies).apply(operands).outputs

    def _is_foldable(self, node: Node) -> bool:
        op, results = node.op, node.outputs
        if isinstance(op, HostOp | StandIn) or any(value.data is None for value in node.inputs):
            return False
        if parameters(op, Expr) or not all(is_static(value.shape) for value in results):
            return False
        if self.target.shape_of is None:
            return True
        # Quantized weights stay so in the file.
        is_dequantization = isinstance(op, Convert) and not results[0].quantization
        is_large = int(results[0].type.size) > _LARGEST_FOLDED_BROADCAST
        return not is_dequantization and not (isinstance(op, Broadcast) and is_large)

    def _parts(self, node: Node) -> Value | Sequence[Value]:
        op = node.op
        if isinstance(op, RawIntegers):
            return op.op(*node.inputs, quantization=node.output.quantization)
        if self.target.shape_of and (sizes := self._as_sizes(node)):
            return sizes
        reason = UnsupportedError(f"no operator computes this {op.name}")
        try:
            if (parts := self.target.translate(node)) is not None:
                return parts
        except FinalRefusalError:
            raise
        except UnsupportedError as error:
            reason = error
        is_conversion = op.takes_quantized_types or isinstance(op, Convert)
        if node.is_quantized and not is_conversion:
            if op.is_primitive or not only_moves(node):
                return in_floats(node)
        elif isinstance(reason, NoKernelError) and (parts := _widened(node, reason.dtype)):
            return parts
        if (parts := self.target.expand(node)) is None and not is_conversion:
            parts = op.decompose(*node.inputs)
        if parts is None:
            raise reason
        return parts

    def _as_sizes(self, node: Node) -> Value | None:
        op = node.op
        if isinstance(op, Size):
            return cast(reshape(SizeVector((op.dim,), self.target.size_dtype)(), ()), INT64)
        if self.sizes and isinstance(op, SizeVector):
            return cast(self.sizes.vector(op.dims), op.dtype)
        if self.sizes and isinstance(op, DefineSizes):
            self.sizes.define(op.symbols, node.inputs[0])
            return node.inputs[0]
        return None


def real_values(node: Node) -> list[Value]:
    """The operands and results that are float32 or quantized."""
    return [value for value in node.inputs + node.outputs if value.type.real.dtype == FLOAT32]


def only_moves(node: Node) -> bool:
    """Whether `node` copies elements and leaves their quantization as it is."""
    return node.op.copies_elements and len({v.quantization for v in real_values(node)}) == 1


def in_floats(node: Node) -> list[Value]:
    """A quantized node as the same operator on floats, between conversions."""
    results = node.op.apply([dequantize(value) for value in node.inputs]).outputs
    return [
        quantize(result, old.quantization) if old.quantization else result
        for result, old in zip(results, node.outputs, strict=True)
    ]


def _widened(node: Node, dtype: DType) -> list[Value] | None:
    """`node` with its operands of `dtype` in a wider type, or None if there is none."""
    if is_half(dtype):
        wider = FLOAT32
    elif dtype == BOOL or (dtype.kind in "iu" and dtype.itemsize < 4):
        wider = INT32
    elif dtype == UINT32:
        wider = INT64
    else:
        return None
    conditions = node.inputs[: isinstance(node.op, Select)]
    others = node.inputs[len(conditions) :]
    is_exempt = node.op.takes_quantized_types or isinstance(node.op, Bitcast | Cast)
    if is_exempt or node.is_quantized or all(value.dtype != dtype for value in others):
        return None
    operands = [cast(value, wider) if value.dtype == dtype else value for value in others]
    results = node.op.apply([*conditions, *operands]).outputs
    return [cast(new, old.dtype) for new, old in zip(results, node.outputs, strict=True)]
