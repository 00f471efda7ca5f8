"""The function that `torch.compile` calls with each graph that it captures."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.utils._pytree import tree_leaves

from ulna.errors import InputError, UnsupportedError
from ulna.formats.pt2.from_torch import name_of
from ulna.formats.pt2.functionalization import UNFOLD_INVERSE, why_unfaithful
from ulna.formats.pt2.operators import translations
from ulna.logs import log
from ulna.pytorch import mutations
from ulna.pytorch.interpolation import keep_interpolation_whole
from ulna.pytorch.offsets import why_storage_is_needed
from ulna.pytorch.overlaps import OverlapCheck
from ulna.pytorch.partition import partition
from ulna.pytorch.segment import TRUST_VERSIONS, Segment
from ulna.pytorch.strides import example_size
from ulna.runtime.settings import Settings

_GRADIENTS = "it needs gradients; call it under torch.no_grad() or torch.inference_mode()"
_OVERLAP = "it changes an input that shares memory with another, or overlaps itself"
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
    compilation = _Compilation(module, example_inputs, chosen)
    try:
        return compilation.function()
    except UnsupportedError as error:
        return _in_pytorch(module, str(error))
    except (RuntimeError, AssertionError) as error:
        # Dynamo steers itself with subclasses of these.
        if compilation.is_traced or type(error) not in (RuntimeError, AssertionError):
            raise
        reason = str(error).strip().partition("\n")[0]
        return _in_pytorch(module, f"AOTAutograd could not trace it: {reason}")


class _Compilation:
    """Takes a graph of Dynamo's through AOTAutograd, which gives a functional ATen graph."""

    def __init__(self, module: Any, inputs: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._module, self._inputs, self._options = module, inputs, options
        self._changed = mutations.inputs_with_new_versions(module)
        self._may_be_direct = not (torch.is_grad_enabled() or torch._C._is_any_autocast_enabled())
        # What to call in place of AOTAutograd's wrapper, if that has nothing to do.
        self._direct: Callable[..., Any] | None = None
        self.is_traced = False

    def function(self) -> Callable[..., Any]:
        """Raises an `UnsupportedError` if the whole graph has to run in PyTorch."""
        self._check_sharing()
        keep_interpolation_whole(self._module)
        wrapped = aot_autograd(
            inference_compiler=self._for_inference,
            fw_compiler=lambda forward, _: make_boxed_func(_in_pytorch(forward, _GRADIENTS)),
            bw_compiler=lambda backward, _: make_boxed_func(backward.forward),
            decompositions=_decompositions(),
        )(self._module, self._inputs)
        compiled = self._direct or wrapped
        if not self._changed:
            return compiled
        return partial(_unless_overlapping, self._overlap_check(), compiled, self._module)

    def _overlap_check(self) -> OverlapCheck:
        return OverlapCheck(self._module, self._inputs, self._changed)

    def _check_sharing(self) -> None:
        if self._changed and self._overlap_check().has_overlap(self._inputs):
            raise UnsupportedError(_OVERLAP)
        if reason := why_storage_is_needed(self._module, self._changed):
            raise UnsupportedError(reason)

    def _for_inference(self, functional: Any, _: Sequence[Any]) -> Any:
        self.is_traced = True
        if further := mutations.changed_inputs(functional) - self._changed:
            self._changed |= further
            self._check_sharing()
        if reason := why_unfaithful(self._module, functional):
            raise UnsupportedError(reason)
        mutations.view_the_inputs_themselves(functional)
        weights, updated = _weights_of(functional), mutations.updated_inputs(functional)
        make_segment = Segment.maker(self._options)
        forward = partition(functional, weights, make_segment, mutations=updated).forward
        if self._may_be_direct and _needs_no_wrapper(functional, self._inputs):
            self._direct = forward
        return make_boxed_func(forward)


def _unless_overlapping(
    check: OverlapCheck, compiled: Callable[..., Any], module: Any, *inputs: Any
) -> Any:
    if not check.has_overlap(inputs):
        return compiled(*inputs)
    log(__name__).warning("a call ran in PyTorch: %s", _OVERLAP)
    return module(*inputs)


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
    return None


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
