"""From a file to a graph: its inputs' shapes, its signatures and its metadata."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ulna.errors import InputError, ModelError, UndecidedError
from ulna.formats.tflite import schema
from ulna.formats.tflite.file import File, Tensor
from ulna.formats.tflite.metadata import read_metadata
from ulna.formats.tflite.subgraphs import Scope
from ulna.formats.tflite.support import check_support
from ulna.formats.tflite.variables import Variables
from ulna.ir.dims import Dim, Shape, as_atom, is_static, symbol, symbols_of
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value
from ulna.ir.types import TensorType
from ulna.ops.host import collect_definitions


def read_graph(
    data: bytes, shapes: Mapping[str, Sequence[Dim]], signature: str | None = None
) -> Graph:
    """The graph of `signature`, or of the first subgraph, with inputs resized to `shapes`.

    Sizes that the file leaves open are symbols. If its layers do not allow that, or not at the
    stored shapes, the inputs are fixed at those.
    """
    file = File(data)
    index = _subgraph_of(file, signature)
    check_support(file, index)
    inputs = [file.tensor(index, n) for n in file.subgraph(index).inputs]
    if len(set(inputs)) != len(inputs):
        raise ModelError("one tensor is given as two inputs")
    fixed = {x: tuple(shapes[x.name]) if x.name in shapes else _stored_shape(x) for x in inputs}
    flexible = {x: fixed[x] if x.name in shapes else _open_shape(x) for x in inputs}
    build = partial(_build, file, index, signature)
    if flexible == fixed:
        return build(fixed)
    try:
        graph = build(flexible, defers=False)
    except (ModelError, UndecidedError):
        return build(fixed)
    if _fits_defaults(graph):
        return graph
    try:
        return build(fixed)
    except ModelError:
        # The stored shape is only a placeholder, such as an image of one pixel.
        return graph


def _subgraph_of(file: File, signature: str | None) -> int:
    subgraphs = {found.signature_key: found.subgraph_index for found in file.model.signature_defs}
    if signature is not None and signature not in subgraphs:
        raise InputError(f"expected one of the signatures {list(subgraphs)}, got {signature!r}")
    return 0 if signature is None else subgraphs[signature]


def _stored_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(1 if size == -1 else size for size in tensor.table.shape)


def _open_shape(tensor: Tensor) -> Shape:
    stored, signature = _stored_shape(tensor), tensor.table.shape_signature
    if len(signature) != len(stored):
        signature = tensor.table.shape
    return tuple(
        symbol(f"{tensor.name}_dim{axis}", min(size, 1)) if signature[axis] == -1 else size
        for axis, size in enumerate(stored)
    )


def _fits_defaults(graph: Graph) -> bool:
    sizes = {
        as_atom(dim): size
        for name, default in graph.default_shapes.items()
        for dim, size in zip(graph.inputs[name].shape, default, strict=True)
    }
    decided = (c for c in graph.conditions if symbols_of([c.expr]) <= sizes.keys())
    return all(condition.holds(sizes) for condition in decided)


def _build(
    file: File,
    index: int,
    signature: str | None,
    shapes: Mapping[Tensor, Shape],
    defers: bool = True,
) -> Graph:
    inputs = {x.name: Value(TensorType(s, x.dtype, x.quantization)) for x, s in shapes.items()}
    scope = Scope(file, index, Variables(), defers)
    with collect_definitions() as definitions:
        results = scope.run(list(inputs.values()))
    outputs: dict[str, Value] = {}
    for position, result in zip(scope.table.outputs, results, strict=True):
        name = scope.tensor(position).name
        if not isinstance(result, Value):
            raise ModelError(f"the output {name!r} is a resource, and has no numbers")
        outputs[f"{name}_{len(outputs)}" if name in outputs else name] = result
    tensors = {scope.tensor(n).name: x for n, x in scope.values.items() if isinstance(x, Value)}
    metadata = {
        "format": "tflite",
        "cacheable": file.cacheable,
        "description": file.model.description,
        "tensor_names": tuple(tensor.name for tensor in file.tensors(index)),
        "signatures": {s.signature_key: _describe(file, s) for s in file.model.signature_defs},
        "reread": partial(read_graph, file.data, signature=signature),
        **(read_metadata(file, list(inputs)) if index == 0 else {}),
    }
    return Graph(
        inputs,
        outputs,
        scope.variables.states,
        tuple(definitions),
        tuple(scope.layers),
        tensors,
        {
            x.name: _stored_shape(x)
            for x, shape in shapes.items()
            if not is_static(shape) and shape == _open_shape(x)
        },
        metadata,
    )


def _describe(file: File, signature: schema.SignatureDef) -> dict[str, Any]:
    """A signature's subgraph, and the tensor that each of its own names stands for."""
    index = signature.subgraph_index
    inputs, outputs = (
        {end.name: file.tensor(index, end.tensor_index).name for end in ends}
        for ends in (signature.inputs, signature.outputs)
    )
    return {"subgraph": index, "inputs": inputs, "outputs": outputs}
