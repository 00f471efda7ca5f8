"""The function that `torch.compile` calls with each graph that it captures."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.utils._pytree import tree_leaves

from ulna.errors import InputError
from ulna.formats.pt2.from_torch import name_of
from ulna.formats.pt2.functionalization import (
    EXPANDED_WRITE,
    STRIDED_WRITE,
    UNFOLD_INVERSE,
    has_expanded_write,
    is_write_through_as_strided,
)
from ulna.formats.pt2.operators import translations
from ulna.logs import log
from ulna.pytorch.interpolation import keep_interpolation_whole
from ulna.pytorch.mutations import overlap_check, updated_inputs, view_the_inputs_themselves
from ulna.pytorch.offsets import why_storage_is_needed
from ulna.pytorch.partition import partition
from ulna.pytorch.segment import TRUST_VERSIONS, Segment
from ulna.pytorch.strides import example_size
from ulna.runtime.settings import Settings

_GRADIENTS = "it needs gradients; call it under torch.no_grad() or torch.inference_mode()"
_OVERLAP = "it changes an input that shares memory with another"
# These choose among the parts of a file.
_FILE_OPTIONS = ("input_shapes", "outputs", "signature")
# A lookup in a smaller table may be folded into a constant, as position biases are.
_LEAST_ELEMENTS_READ_IN_PLACE = 1 << 18


def ulna(
    module: Any,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are `trust_versions` and those of `ulna.load`. A `mode` is only for Inductor."""
    chosen = dict(options or {})
    _check_options(chosen)
    if reason := _why_all_in_pytorch(module, example_inputs):
        return _in_pytorch(module, reason)
    has_overlap = overlap_check(module)
    if has_overlap is None:
        return _compiled(module, example_inputs, chosen)
    if has_overlap(example_inputs):
        return _in_pytorch(module, _OVERLAP)
    compiled = _compiled(module, example_inputs, chosen)

    def checked(*inputs: Any) -> Any:
        if not has_overlap(inputs):
            return compiled(*inputs)
        log(__name__).warning("a call ran in PyTorch: %s", _OVERLAP)
        return module(*inputs)

    return checked


def _compiled(
    module: Any, example_inputs: Sequence[Any], options: Mapping[str, Any]
) -> Callable[..., Any]:
    keep_interpolation_whole(module)
    may_be_direct = not (torch.is_grad_enabled() or torch._C._is_any_autocast_enabled())
    # What to call in place of AOTAutograd's wrapper, if anything.
    direct: list[Callable[..., Any]] = []

    def for_inference(aten_module: Any, _: Sequence[Any]) -> Any:
        if aten_module.graph.find_nodes(op="call_function", target=UNFOLD_INVERSE):
            direct.append(_in_pytorch(module, "it writes to the windows of unfold"))
        elif not view_the_inputs_themselves(aten_module):
            direct.append(_in_pytorch(module, "it returns a view of an input that it changes"))
        if direct:
            return make_boxed_func(aten_module.forward)
        weights, mutations = _weights_of(aten_module), updated_inputs(aten_module)
        forward = partition(aten_module, weights, Segment.maker(options), None, mutations).forward
        if may_be_direct and _needs_no_wrapper(aten_module, example_inputs):
            direct.append(forward)
        return make_boxed_func(forward)

    backend = aot_autograd(
        inference_compiler=for_inference,
        fw_compiler=lambda forward, _: make_boxed_func(_in_pytorch(forward, _GRADIENTS)),
        bw_compiler=lambda backward, _: make_boxed_func(backward.forward),
        decompositions=_decompositions(),
    )
    try:
        compiled: Callable[..., Any] = backend(module, example_inputs)
    except RuntimeError as error:
        if not is_write_through_as_strided(error):
            raise
        return _in_pytorch(module, STRIDED_WRITE)
    return direct[0] if direct else compiled


def _check_options(options: Mapping[str, Any]) -> None:
    Settings.parse({name: value for name, value in options.items() if name != TRUST_VERSIONS})
    if not isinstance(trust := options.get(TRUST_VERSIONS), bool | None):
        raise InputError(f"{TRUST_VERSIONS}: expected True or False, but got {trust!r}")
    if unusable := [name for name in _FILE_OPTIONS if name in options]:
        raise InputError(f"torch.compile cannot take the options {unusable}")


def _in_pytorch(module: Any, reason: str) -> Callable[..., Any]:
    log(__name__).warning("a graph runs in PyTorch: %s", reason)
    forward: Callable[..., Any] = module.forward
    return forward


def _why_all_in_pytorch(module: Any, example_inputs: Sequence[Any]) -> str | None:
    tensors = [x for x in example_inputs if isinstance(x, torch.Tensor)]
    if tensors and all(x.device.type != "cpu" for x in tensors):
        return f"its tensors are on the device {tensors[0].device}"
    results = module.graph.output_node().all_input_nodes
    examples = tree_leaves([node.meta.get("example_value") for node in results])
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in examples):
        return _GRADIENTS
    return EXPANDED_WRITE if has_expanded_write(module) else why_storage_is_needed(module)


def _decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's ways to Core ATen, but for the operators that Ulna translates whole.

    A random operator stays whole too, so that PyTorch draws the same numbers as without Ulna.
    """
    return {
        target: function
        for target, function in core_aten_decompositions().items()
        if name_of(target) not in translations()
        and target is not UNFOLD_INVERSE
        and torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ())
    }


def _needs_no_wrapper(module: Any, example_inputs: Sequence[Any]) -> bool:
    """Whether AOTAutograd's wrapper, which costs as much as a small model, has nothing to do.

    It unpacks subclasses, writes changed inputs back, restores aliases, and marks dynamic results.
    """
    metadata = TracingContext.get().fw_metadata
    plain = (torch.Tensor, torch.nn.Parameter, torch.SymInt, int)
    inputs, (results,) = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args
    return (
        all(type(x) in plain for x in example_inputs)
        and (len(inputs), len(results)) == (len(example_inputs), len(metadata.output_info))
        and not (metadata.tokens or metadata.grad_enabled_mutation is not None)
        and not any(x.mutation_type.name != "NOT_MUTATED" for x in metadata.input_info)
        and all(x.output_type.name == "non_alias" for x in metadata.output_info)
        and not any(x.dynamic_dims for x in metadata.output_info)
        and all(type(x).__name__ == "PlainTensorMeta" for x in metadata.subclass_fw_graph_out_meta)
    )


def _weights_of(module: Any) -> set[Any]:
    """The parameters, buffers and constants to compile in. None is one that the graph changes."""
    metadata = TracingContext.get().fw_metadata
    inputs = module.graph.find_nodes(op="placeholder")
    weights = set(module.graph.find_nodes(op="get_attr"))
    # Effect tokens shift the positions.
    if len(inputs) == len(metadata.input_info):
        static = metadata.static_input_indices
        weights.update(inputs[n] for n in static if not metadata.input_info[n].mutates_data)
    return {node for node in weights if not _is_large_lookup_table(node)}


def _is_large_lookup_table(node: Any) -> bool:
    """Rows are read as quickly from the tensor itself, and then it needs no copy and no watch."""
    return (
        bool(node.users)
        and all(x.target is torch.ops.aten.embedding.default for x in node.users)
        and example_size(node.meta["val"].numel()) >= _LEAST_ELEMENTS_READ_IN_PLACE
    )
