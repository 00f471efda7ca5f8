"""Writing PyTorch's own graphs as `.pt2` archives in memory, for the reader to translate.

`torch.export.save` would add stack traces, object ids and pickled samples. Without those, equal
graphs with equal weights give equal bytes in every process, so the cache finds them.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from ulna.errors import UnsupportedError
from ulna.formats.pt2.archive import pack
from ulna.formats.pt2.functionalization import UNFOLD_INVERSE, nodes_of, why_unfaithful
from ulna.formats.pt2.operators import translations
from ulna.formats.pt2.program import (
    DTYPE_NAMES,
    KEYWORD,
    SCHEMA_VERSION,
    STRIDED,
    Role,
    operator_name,
)
from ulna.ir.types import Array

DTYPE_CODES = {getattr(torch, name): code for code, name in DTYPE_NAMES.items()}
_SYMBOLIC_TAGS = {torch.SymInt: "sym_int", torch.SymFloat: "sym_float", torch.SymBool: "sym_bool"}
_PLAIN_TAGS = {bool: "bool", int: "int", float: "float", str: "string"}


def name_of(target: Any) -> str:
    """The name by which `translations()` would know a node's target."""
    if isinstance(target, torch._ops.OpOverload):
        return operator_name(str(target))
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return operator_name(f"{target.__module__}.{getattr(target, '__name__', target)}")


def bytes_of(tensor: Any) -> Array:
    """A copy of a tensor's elements in row-major order. `numpy` would pin the tensor's storage."""
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    elements: Array = copy.as_strided([copy.numel()], [1]).view(torch.uint8).numpy()
    return elements


def archive_of_exported(program: Any) -> bytes:
    """An `ExportedProgram`, after PyTorch has decomposed the operators that Ulna lacks."""
    calls = [node for node in nodes_of(program.graph_module) if node.op == "call_function"]
    guards = program._guards_code
    argument_names = program.module_call_graph[0].signature.forward_arg_names or ()
    # Decomposing traces the program again, which can take minutes if its sizes are open.
    if not all(_is_read_as_it_is(x.target) or _is_activation_in_place(x) for x in calls):
        program = _decomposed(program)
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    inputs, outputs = (
        [Role(_kind(spec), spec.target or "") for spec in specs]
        for specs in (signature.input_specs, signature.output_specs)
    )
    weights = {role.target: stored[role.target] for role in inputs if role.target in stored}
    ranges = {str(name): (x.lower, x.upper) for name, x in program.range_constraints.items()}
    module = program.graph_module
    return archive_of_graph(module, inputs, outputs, weights, ranges, guards, argument_names)


def _decomposed(program: Any) -> Any:
    table = torch.export.default_decompositions()
    for target in [*filter(_is_kept_whole, table)]:
        del table[target]
    try:
        decomposed = program.run_decompositions(table)
    except RuntimeError as error:
        raise UnsupportedError(f"PyTorch could not decompose the program: {error}") from error
    if reason := why_unfaithful(program.graph_module, decomposed.graph_module):
        raise UnsupportedError(f"PyTorch cannot decompose the program faithfully: {reason}")
    return decomposed


def _is_read_as_it_is(target: Any) -> bool:
    name = name_of(target)
    return target is operator.getitem or (name in translations() and "autocast" not in name)


def _is_activation_in_place(node: Any) -> bool:
    """Whether a call such as `relu_` overwrites a new tensor that nothing else reads."""
    name, operands = name_of(node.target), node.all_input_nodes
    if not name.endswith("_") or len(operands) != 1 or len(operands[0].users) != 1:
        return False
    if operands[0].op != "call_function":
        return False
    found = map(translations().get, (name[:-1], name_of(operands[0].target)))
    return all(each is not None and not each.aliases for each in found)


def _is_kept_whole(target: Any) -> bool:
    schema, translation = target._schema, translations().get(name_of(target))
    # These change their running statistics, though their schemas do not say so.
    is_pure = not schema.is_mutable and not schema.name.endswith(("batch_norm", "instance_norm"))
    is_view = any(result.alias_info for result in schema.returns)
    is_translated = translation is not None and not translation.aliases
    return (is_translated and is_pure and not is_view) or target is UNFOLD_INVERSE


def _kind(spec: Any) -> str:
    kind: str = spec.kind.name.lower()
    return "tensor_constant" if kind == "constant_tensor" else kind


def archive_of_graph(
    module: Any,
    inputs: Sequence[Role],
    outputs: Sequence[Role],
    weights: Mapping[str, Any],
    ranges: Mapping[str, tuple[Any, Any]],
    guards: Sequence[str] = (),
    argument_names: Sequence[str] = (),
) -> bytes:
    """An FX graph of ATen operators, each of whose nodes has an example value in its `meta`."""
    document = {
        "graph_module": {
            "graph": _GraphWriter(module).document(),
            "signature": {
                "input_specs": [{kind: {"target_name": name}} for kind, name in inputs],
                "output_specs": [{kind: {"target_name": name}} for kind, name in outputs],
            },
            "module_call_graph": [{"signature": {"forward_arg_names": list(argument_names)}}],
        },
        "range_constraints": {
            name: {"min_val": _finite(low), "max_val": _finite(high)}
            for name, (low, high) in ranges.items()
        },
        "schema_version": {"major": SCHEMA_VERSION},
        "torch_version": str(torch.__version__),
        "guards_code": list(guards),
        "default_dtype": DTYPE_CODES[torch.get_default_dtype()],
    }
    members: dict[str, bytes | memoryview] = {"models/model.json": json.dumps(document).encode()}
    config = {}
    paths: dict[int, str] = {}
    for name, tensor in weights.items():
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not is_plain or tensor.is_meta or tensor.layout != torch.strided:
            raise UnsupportedError(f"{name!r} is not a plain tensor with data")
        # Tied weights are stored once.
        if id(tensor) not in paths:
            paths[id(tensor)] = f"weight_{len(paths)}"
            members[f"data/weights/{paths[id(tensor)]}"] = bytes_of(tensor).data
        meta = _tensor_meta(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        config[name] = {"path_name": paths[id(tensor)], "use_pickle": False, "tensor_meta": meta}
    members["data/weights/model_weights_config.json"] = json.dumps({"config": config}).encode()
    return pack(members)


def _finite(bound: Any) -> int | None:
    return int(bound) if isinstance(bound, int | sympy.Integer) else None


def _size(size: Any) -> dict[str, Any]:
    formula = size.node.expr if isinstance(size, torch.SymInt) else size
    if isinstance(formula, int | sympy.Integer):
        return {"as_int": int(formula)}
    return {"as_expr": {"expr_str": sympy.srepr(formula)}}


def _tensor_meta(tensor: Any) -> dict[str, Any]:
    is_strided = tensor.layout == torch.strided
    return {
        "dtype": DTYPE_CODES.get(tensor.dtype, 0),
        "layout": STRIDED if is_strided else 0,
        "sizes": [*map(_size, tensor.shape)],
        "strides": [*map(_size, tensor.stride() if is_strided else ())],
        "storage_offset": _size(tensor.storage_offset() if is_strided else 0),
    }


class _GraphWriter:
    """As in PyTorch's files, a call lists all its results, and `getitem` nodes only name them."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._tensors: dict[str, Any] = {}
        self._sizes: dict[str, Any] = {}
        self._written: dict[Any, Any] = {}

    def document(self) -> dict[str, Any]:
        inputs, calls, outputs = [], [], []
        for node in self._module.graph.nodes:
            if node.op == "placeholder":
                self._written[node] = self._result(node.name, node.meta.get("val"))
                inputs.append(self._written[node])
            elif node.op == "get_attr":
                body = _GraphWriter(operator.attrgetter(node.target)(self._module)).document()
                self._written[node] = {"as_graph": {"graph": body}}
            elif node.op == "output":
                results = node.args[0] if isinstance(node.args[0], list | tuple) else node.args
                outputs = [*map(self._argument, results)]
            elif node.target is operator.getitem:
                self._written[node] = self._written[node.args[0]][node.args[1]]
            else:
                calls.append(self._call(node))
        values = {"tensor_values": self._tensors, "sym_int_values": self._sizes}
        return {"inputs": inputs, "nodes": calls, "outputs": outputs, **values}

    def _call(self, node: Any) -> dict[str, Any]:
        inputs = [{"arg": self._argument(x)} for x in node.args]
        named = node.kwargs.items()
        keywords = [{"name": name, "arg": self._argument(x), "kind": KEYWORD} for name, x in named]
        example = node.meta.get("val")
        if isinstance(example, list | tuple):
            names = {x.args[1]: x.name for x in node.users if x.target is operator.getitem}
            results = self._written[node] = [
                self._result(names.get(n, f"{node.name}.{n}"), x) for n, x in enumerate(example)
            ]
        else:
            results = [self._written.setdefault(node, self._result(node.name, example))]
        target = name_of(node.target)
        return {
            "name": node.name,
            "target": target,
            "inputs": inputs + keywords,
            "outputs": results,
        }

    def _result(self, name: str, example: Any) -> Any:
        if isinstance(example, torch.Tensor):
            self._tensors[name] = _tensor_meta(example)
            return {"as_tensor": {"name": name}}
        if isinstance(example, torch.SymInt):
            self._sizes[name] = _size(example)
        if tag := _SYMBOLIC_TAGS.get(type(example)):
            return {f"as_{tag}": {"as_name": name}}
        return self._argument(example)

    def _argument(self, item: Any) -> Any:
        if isinstance(item, fx.Node):
            return self._written[item]
        if isinstance(item, list | tuple):
            # This kind of list wraps each item in a union, so it can hold any mixture.
            return {"as_optional_tensors": [*map(self._argument, item)]}
        if item is None:
            return {"as_none": True}
        if tag := _PLAIN_TAGS.get(type(item)):
            return {f"as_{tag}": item}
        return {f"as_other_{type(item).__name__}": True}
