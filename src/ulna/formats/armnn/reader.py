"""Builds a graph from the tables of a `.armnn` file. `layers` translates each kind of layer."""

from __future__ import annotations

import graphlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ulna import limits
from ulna.builder import Builder
from ulna.errors import ModelError, UnsupportedError
from ulna.flatbuffers import damaged, element
from ulna.formats.armnn import schema
from ulna.formats.armnn.layers import COPYING_LAYERS, LAYERS
from ulna.formats.armnn.layers.context import LayerContext
from ulna.formats.armnn.schema import TensorInfo
from ulna.formats.armnn.tensors import (
    DTYPES,
    computed_quantization,
    fixed_shape_of,
    present,
    shape_of,
    value_of,
)
from ulna.ir.conditions import require
from ulna.ir.dims import is_static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value, as_tuple
from ulna.ir.types import FLOAT32, Quantization, TensorType
from ulna.ops.elementwise import cast
from ulna.ops.movement import reshape
from ulna.ops.quantized import dequantize, reinterpreted


class _Entry(NamedTuple):
    table: Any
    base: schema.Base
    sources: list[tuple[int, int]]

    @property
    def name(self) -> str:
        return self.base.name or f"{self.table.kind}_{self.base.index}"

    @property
    def slots(self) -> list[schema.InputSlot]:
        return sorted(self.base.input_slots, key=lambda slot: slot.index)

    @property
    def declared(self) -> list[TensorInfo | None]:
        ordered = sorted(self.base.output_slots, key=lambda slot: slot.index)
        return [slot.tensor_info for slot in ordered]


def to_graph(network: schema.Network) -> Graph:
    """The graph, with the binding id of each input and output under `metadata["bindings"]`."""
    return _Reader(network).graph()


def _entries(network: schema.Network) -> dict[int, _Entry]:
    entries: dict[int, _Entry] = {}
    limits.LAYERS.check(len(network.layers), "the model has")
    newer = [
        n for n, wrapper in enumerate(network.layers) if not isinstance(wrapper.layer, schema.Layer)
    ]
    if newer:
        raise UnsupportedError(f"layers {newer} of the file are of no kind that Ulna knows")
    for wrapper in network.layers:
        table: Any = wrapper.layer
        owner = present(table.binding, "a binding") if "binding" in table.fields else table
        entry = _Entry(table, present(owner.base, "a layer's base"), [])
        limits.OPERANDS.check(max(len(entry.slots), len(entry.declared)), "a layer has")
        for slot in entry.slots:
            require(slot.connection, f"input {slot.index} of {entry.name!r} is not connected")
            entry.sources.append(slot.connection)  # type: ignore[arg-type]
        if entries.setdefault(entry.base.index, entry) is not entry:
            raise damaged(f"two layers have the index {entry.base.index}")
    return entries


def _in_order(entries: dict[int, _Entry]) -> list[int]:
    """The layers' indices in topological order: the file's own order, if that is one."""
    sources = {index: [layer for layer, _ in entry.sources] for index, entry in entries.items()}
    if missing := {layer for layers in sources.values() for layer in layers} - entries.keys():
        raise damaged(f"it refers to layer {min(missing)}, which it lacks")
    place = {index: n for n, index in enumerate(entries)}
    if all(place[layer] < place[index] for index, layers in sources.items() for layer in layers):
        return list(entries)
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as cycle:
        names = [entries[index].name for index in cycle.args[1]]
        raise ModelError(f"the layers {names} form a cycle") from None


class _Reader:
    def __init__(self, network: schema.Network) -> None:
        self.network, self.entries = network, _entries(network)
        self.features = network.features or schema.Features()
        self.builder = Builder()
        self.values: dict[int, Sequence[Value]] = {}
        self.used = {source for entry in self.entries.values() for source in entry.sources}

    def graph(self) -> Graph:
        inputs = self._bound_layers("Input", self.network.input_ids)
        outputs = self._bound_layers("Output", self.network.output_ids)
        for name, entry in inputs.items():
            self.values[entry.base.index] = [self._input(name, entry)]
        unsupported = []
        for index in _in_order(self.entries):
            entry = self.entries[index]
            if entry.table.kind == "Constant":
                self.values[index] = [value_of(present(entry.table.input, "a constant"))]
            elif "binding" not in entry.table.fields:
                try:
                    self.values[index] = self._layer(entry)
                except UnsupportedError as error:
                    unsupported.append(f"\n  {entry.name} ({entry.table.kind}): {error}")
                    self.values[index] = [Value(_declared_type(info)) for info in entry.declared]
        if unsupported:
            raise UnsupportedError("these layers are not supported:" + "".join(unsupported))
        for name, entry in outputs.items():
            self.builder.output(element(self._operands(entry), 0, "an output's slot"), name)
        bindings = [
            {name: entry.table.binding.binding_id for name, entry in bound.items()}
            for bound in (inputs, outputs)
        ]
        metadata = {"format": "armnn", "bindings": {"inputs": bindings[0], "outputs": bindings[1]}}
        return replace(self.builder.build(), metadata=metadata)

    def _bound_layers(self, kind: str, ids: Sequence[int]) -> dict[str, _Entry]:
        """The Input or Output layers, in the order of `ids`, under unique names."""
        place = {number: n for n, number in enumerate(ids)}

        def position(entry: _Entry) -> int:
            by_binding = self.features.binding_ids_scheme
            number = entry.table.binding.binding_id if by_binding else entry.base.index
            return place.get(number, len(place))

        bound: dict[str, _Entry] = {}
        for entry in sorted(
            (e for e in self.entries.values() if e.table.kind == kind), key=position
        ):
            bound[f"{entry.name}_{entry.base.index}" if entry.name in bound else entry.name] = entry
        return bound

    def _input(self, name: str, entry: _Entry) -> Value:
        info = element(entry.declared, 0, "an input's slot")
        shape = shape_of(info) if info else None
        if info is None or shape is None:
            raise ModelError(f"the input {name!r} has no shape")
        sizes = [f"{name}_{axis}" if size is None else size for axis, size in enumerate(shape)]
        dtype, quantization = DTYPES[info.data_type], computed_quantization(info)
        return self.builder.input(name, sizes, dtype, quantization=quantization)

    def _operands(self, entry: _Entry) -> list[Value]:
        operands = []
        for slot, (layer, position) in zip(entry.slots, entry.sources, strict=True):
            value = element(self.values.get(layer, ()), position, "an output slot")
            if slot.is_overridden and (info := slot.overridden_tensor_info):
                value = _relabelled(reshape(value, _declared_type(info).shape), info)
            operands.append(value)
        return operands

    def _layer(self, entry: _Entry) -> Sequence[Value]:
        kind, index = entry.table.kind, entry.base.index
        # Files often declare wrong types for outputs that nothing reads, so those are ignored.
        declared = [i if (index, n) in self.used else None for n, i in enumerate(entry.declared)]
        wanted: list[Quantization | None] = []

        def compute() -> list[Value]:
            layer = LayerContext(
                self.builder, entry.table, self._operands(entry), entry.declared, self.features
            )
            results = []
            for result, info in zip(layer.run(LAYERS[kind]), declared, strict=True):
                result, quantization = _as_declared(result, info, kind in COPYING_LAYERS)
                results.append(result)
                wanted.append(quantization)
            return results

        return as_tuple(self.builder.layer(kind, compute, name=entry.name, quantization=wanted))


def _declared_type(info: TensorInfo | None) -> TensorType:
    info = info or TensorInfo(data_type="Float32")
    shape = tuple(1 if size is None else size for size in shape_of(info) or ())
    return TensorType(shape, DTYPES[info.data_type], computed_quantization(info))


def _relabelled(value: Value, info: TensorInfo) -> Value:
    """The same bytes, quantized as `info` says."""
    same = value.dtype == DTYPES[info.data_type] and value.dtype.itemsize <= 2
    return reinterpreted(value, computed_quantization(info)) if same else value


def _as_declared(
    value: Value, info: TensorInfo | None, copies: bool
) -> tuple[Value, Quantization | None]:
    """Give a result the shape and dtype that its slot declares. Also returns its quantization.

    Ulna's type rules decide the sizes. The declared shape may only add or remove axes of size 1.
    """
    if info is None:
        return value, None
    if (sizes := fixed_shape_of(info)) is not None and is_static(value.shape):
        fits = [size for size in sizes if size != 1] == [n for n in value.shape if n != 1]
        require(fits, f"its output is declared as {list(sizes)}, but is {list(value.shape)}")
        value = reshape(value, sizes)
    value = _relabelled(value, info) if copies else value
    quantization = computed_quantization(info)
    if quantization:
        return (value if value.quantization else cast(value, FLOAT32)), quantization
    return cast(dequantize(value), DTYPES[info.data_type]), None
