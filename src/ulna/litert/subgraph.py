"""Runs one subgraph for the interpreter, and owns its input and output buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ulna.api import load
from ulna.errors import InputError, UlnaError
from ulna.formats.tflite.file import File, Tensor
from ulna.ir.dims import is_static, static
from ulna.ir.types import Array
from ulna.litert.details import tensor_details
from ulna.litert.errors import ArgumentError, ResizeError, RunError
from ulna.runtime.model import Model
from ulna.tools.error_mapping import reraise_as

Shapes: TypeAlias = tuple[tuple[int, ...], ...]
KEPT_SHAPES = 64


class Allocation:
    """A model and its buffers for one set of input shapes. `arrays` has them by tensor index."""

    def __init__(self, model: Model, subgraph: SubgraphRunner, preserve_all: bool) -> None:
        self.model, self._indices = model, subgraph.outputs
        shapes = subgraph.named_shapes()
        outputs = model.outputs_for(shapes)
        self.inputs = [np.zeros(shapes[info.name], info.dtype) for info in model.inputs]
        results = [
            np.zeros([size if isinstance(size, int) else 0 for size in info.shape], info.dtype)
            for info in outputs
        ]
        self._given = dict(zip(subgraph.inputs, self.inputs, strict=True))
        self.arrays = dict(zip(self._indices, results, strict=True)) | self._given
        # The latest run's intermediate tensors, once they have been preserved or requested.
        self.intermediates: dict[str, Array] | None = None
        self.run: Callable[[], None]
        if preserve_all:
            self.run = lambda: self._store_outputs(self._trace(self.model))
        elif all(info.shape == x.shape for info, x in zip(outputs, results, strict=True)):
            self.run = model.bind(*self.inputs, out=results)
        else:
            self.run = lambda: self._store_outputs(self.model.run(*self.inputs))

    def _store_outputs(self, outputs: Mapping[str, Array]) -> None:
        self.arrays.update(dict(zip(self._indices, outputs.values(), strict=True)) | self._given)

    def _trace(self, model: Model) -> dict[str, Array]:
        self.intermediates = intermediates = {}
        return model.debug(
            lambda output: intermediates.update({output.name: output.data}), *self.inputs
        )

    def intermediate_tensors(self) -> dict[str, Array]:
        """The intermediate tensors. Fusion removes them, so the latest run is repeated unfused."""
        if self.intermediates is None:
            again = self.model.clone()
            again.set_state(self.model.previous_state)
            self._trace(again)
        return self.intermediates or {}


class ResourceVariables:
    """The file's resource variables, which all subgraphs and shapes share.

    Each `Model` has its own copy, so the values are passed on whenever another allocation runs.
    """

    def __init__(self) -> None:
        self.owner: Allocation | None = None
        self._values: dict[str, Array] = {}

    @staticmethod
    def of(model: Model) -> dict[str, Array]:
        return {name: x for name, x in model.state.items() if name.startswith("resource ")}

    def transfer_to(self, allocation: Allocation) -> None:
        if self.owner:
            self._values |= self.of(self.owner.model)
        shared = self._values.keys() & self.of(allocation.model).keys()
        allocation.model.set_state({name: self._values[name] for name in shared})
        self.owner = allocation


class SubgraphRunner:
    """One subgraph's current input shapes, and its allocations for recent shapes.

    `options` are keywords for `ulna.load`. `arrays` is empty until the tensors are allocated.
    """

    def __init__(
        self,
        file: File,
        index: int,
        options: Mapping[str, Any],
        resources: ResourceVariables,
        preserve_all: bool,
        compress_zero_points: bool,
    ) -> None:
        self._compress_zero_points = compress_zero_points
        self._file, self._options = file, options
        self._resources, self._preserve_all = resources, preserve_all
        table, self.tensors = file.subgraph(index), file.tensors(index)
        self.outputs = list(table.outputs)
        self._names = {n: file.tensor(index, n).name for n in table.inputs}
        # Other subgraphs than the first are loaded by signature, under its names and in its order.
        signatures = (each for each in file.model.signature_defs if each.subgraph_index == index)
        if index and (signature := next(signatures, None)):
            self._options = {**options, "signature": signature.signature_key}
            self._names = {end.tensor_index: end.name for end in signature.inputs} or self._names
            self.outputs = [end.tensor_index for end in signature.outputs] or self.outputs
        self.inputs = list(self._names)
        self._shapes = {n: _default_shape(file.tensor(index, n)) for n in self.inputs}
        self._default_shapes = tuple(self._shapes.values())
        # Shapes requested for outputs and intermediates since the last allocation.
        self._requested_shapes: dict[int, tuple[int, ...]] = {}
        self._allocations: dict[Shapes, Allocation] = {}
        self.allocation: Allocation | None = None
        self.arrays: dict[int, Array] = {}

    def named_shapes(self) -> dict[str, tuple[int, ...]]:
        return {self._names[index]: shape for index, shape in self._shapes.items()}

    def resize(self, index: int, shape: tuple[int, ...], strict: bool = False) -> None:
        """As in LiteRT, a layer's output may be resized too, but `allocate` overrides that."""
        if self._shapes.get(index) == shape:
            return
        if not 0 <= index < len(self.tensors):
            raise ResizeError(f"Invalid tensor index {index}: there are {len(self.tensors)}")
        tensor = self.tensors[index]
        if min(shape, default=0) < 0:
            raise ResizeError(f"expected sizes from 0 up, but got {list(shape)}")
        if strict and not _matches_signature(tensor, shape):
            declared = list(tensor.table.shape_signature or tensor.table.shape)
            raise RunError(f"a strict resize changes only the -1 of {declared}; got {list(shape)}")
        if index in self._shapes:
            self._shapes[index] = shape
        elif shape == self._shape_of(index):
            return
        elif tensor.table.is_variable or tensor.value is not None:
            raise ResizeError(f"{tensor.name!r} is a constant or a variable, and has a fixed size")
        else:
            self._requested_shapes[index] = shape
        self.allocation, self.arrays = None, {}

    def allocate(self) -> Allocation:
        if self.allocation:
            return self.allocation
        shapes = tuple(self._shapes.values())
        if allocation := self._allocations.pop(shapes, None):
            _reset_variables(allocation.model)
        else:
            with reraise_as(RunError):
                allocation = self._new_allocation(shapes)
        self._allocations[shapes] = self.allocation = allocation
        if len(self._allocations) > KEPT_SHAPES:
            del self._allocations[next(iter(self._allocations))]
        self.arrays, self._requested_shapes = allocation.arrays, {}
        return allocation

    def _new_allocation(self, shapes: Shapes) -> Allocation:
        """Load a model for `shapes`.

        Most programs resize once, so the first shapes get specialized code. Later shapes share the
        model with the file's dynamic dimensions, if that accepts them.
        """
        if shapes == self._default_shapes:
            return Allocation(self._unresized_model.clone(), self, self._preserve_all)
        if self._allocations and all(
            _matches_signature(self.tensors[n], s) for n, s in self._shapes.items()
        ):
            with suppress(InputError):
                return Allocation(self._unresized_model.clone(), self, self._preserve_all)
        model = load(self._file.data, input_shapes=self.named_shapes(), **self._options)
        return Allocation(model, self, self._preserve_all)

    @cached_property
    def _unresized_model(self) -> Model:
        return load(self._file.data, **self._options)

    def invoke(self) -> None:
        if (allocation := self.allocation) is None:
            raise RunError("Invoke called on model that is not ready: call allocate_tensors()")
        try:
            if self._resources.owner is not allocation:
                self._resources.transfer_to(allocation)
            allocation.intermediates = None
            allocation.run()
        except UlnaError as error:
            raise RunError(str(error)) from None

    def reset_variables(self) -> None:
        if self.allocation:
            _reset_variables(self.allocation.model)

    def write(self, index: int, value: Any) -> None:
        array, name = np.asarray(value), self._tensor(index).name
        target = self.read(index)
        is_variable = self.tensors[index].table.is_variable
        if index not in self.arrays and not is_variable:
            raise ArgumentError(f"Cannot set tensor: {name!r} is no input, output or variable")
        if (array.dtype, array.shape) != (target.dtype, target.shape):
            expected, got = (f"{x.dtype}{list(x.shape)}" for x in (target, array))
            raise ArgumentError(f"Cannot set tensor: expected {expected} for {name!r}, got {got}")
        if index in self.arrays:
            target[...] = array
        else:
            self.allocate().model.set_state({name: array})

    def read(self, index: int) -> Array:
        """The buffer itself of an input or an output, or a copy of any other tensor."""
        if index in self.arrays:
            return self.arrays[index]
        tensor = self._tensor(index)
        with reraise_as(ArgumentError):
            if not tensor.table.is_variable and tensor.value and tensor.value.data is not None:
                return tensor.value.data.copy()
            if self.allocation is None:
                raise InputError("Tensor is unallocated. Try calling allocate_tensors() first")
            if tensor.name in (state := self.allocation.model.state):
                return state[tensor.name]
            if tensor.name not in (intermediates := self.allocation.intermediate_tensors()):
                raise InputError(f"no layer writes numbers to the tensor {tensor.name!r}")
        return intermediates[tensor.name].copy()

    def _tensor(self, index: int) -> Tensor:
        if not 0 <= index < len(self.tensors):
            raise ArgumentError(f"Invalid tensor index {index}: there are {len(self.tensors)}")
        return self.tensors[index]

    def _shape_of(self, index: int) -> tuple[int, ...]:
        if index in self.arrays:
            return self.arrays[index].shape
        return (self._requested_shapes | self._shapes).get(index, self.tensors[index].table.shape)

    def details(self, index: int) -> dict[str, Any]:
        return tensor_details(
            self._tensor(index), self._shape_of(index), self._compress_zero_points
        )

    def all_details(self) -> list[dict[str, Any]]:
        details = [self.details(index) for index in range(len(self.tensors))]
        if self.allocation and tuple(self._shapes.values()) != self._default_shapes:
            from ulna.tools.graphs import read_selected

            options = {**self._options, "input_shapes": self.named_shapes()}
            values = read_selected(self._file.data, options).tensors
            for index, tensor in enumerate(self.tensors):
                value = values.get(tensor.name)
                if value and is_static(value.shape):
                    details[index] = tensor_details(
                        tensor, static(value.shape), self._compress_zero_points
                    )
        return details


def _default_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(1 if size == -1 else size for size in tensor.table.shape)


def _matches_signature(tensor: Tensor, shape: Sequence[int]) -> bool:
    """Whether `shape` matches the tensor's shape signature, in which -1 is any size."""
    declared = tensor.table.shape_signature or tensor.table.shape
    pairs = zip(declared, shape, strict=False)
    return len(declared) == len(shape) and all(size in (-1, given) for size, given in pairs)


def _reset_variables(model: Model) -> None:
    """As in LiteRT, variable tensors go back to zero and resource variables stay."""
    kept = ResourceVariables.of(model)
    model.reset()
    model.set_state(kept)
