"""`INetwork`, which a parser returns or a program builds layer by layer, and its layers and slots.

A built network is serialized to the `.armnn` format in memory, and then loaded as a file would be.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ulna.flatbuffers import encode
from ulna.formats.armnn import IDENTIFIER, schema
from ulna.formats.armnn.tensors import array_of, const_tensor
from ulna.pyarmnn.descriptors import ConcatDescriptor, Descriptor
from ulna.pyarmnn.errors import ArmNNError
from ulna.pyarmnn.tensors import ConstTensor, TensorInfo

_WEIGHTED = ("Convolution2d", "Convolution3d", "DepthwiseConvolution2d", "FullyConnected")
_BINARY = """
    Addition Subtraction Multiplication Division Maximum Minimum Equal Greater Comparison
    ElementwiseBinary LogicalBinary BatchMatMul Gather GatherNd Merge Prelu ReverseV2
"""
# The numbers of input and output slots by layer type. The default is one of each, and
# `_slot_counts` handles the layers whose counts depend on their descriptor.
_SLOTS = {
    **dict.fromkeys(_BINARY.split(), (2, 1)),
    "Input": (0, 1),
    "Constant": (0, 1),
    "Output": (1, 0),
    "Switch": (2, 2),
    "DetectionPostProcess": (2, 4),
    "ScatterNd": (3, 1),
    "QuantizedLstm": (3, 2),
    "QLstm": (3, 3),
    "UnidirectionalSequenceLstm": (3, 3),
    "Lstm": (3, 4),
}
_guids = itertools.count(1)


class SerializedNetwork(NamedTuple):
    """A model's bytes and fixed shapes, and the binding id of each input and output by name."""

    data: bytes
    shapes: Mapping[str, tuple[int, ...]]
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


# Pickles that Ulna 0.1.0 wrote of a parsed network use this name.
Source = SerializedNetwork


class IInputSlot:
    def __init__(self) -> None:
        self.source: IOutputSlot | None = None

    def GetConnection(self) -> IOutputSlot | None:
        return self.source


class IOutputSlot:
    def __init__(self, owner: IConnectableLayer, index: int) -> None:
        self.owner, self.index = owner, index
        self._info: TensorInfo | None = None
        self._readers: list[IInputSlot] = []

    def Connect(self, destination: IInputSlot) -> int:
        if destination.source is not None:
            raise ArmNNError("the input slot is already connected")
        destination.source = self
        self._readers.append(destination)
        return len(self._readers) - 1

    def Disconnect(self, slot: IInputSlot) -> None:
        if slot in self._readers:
            self._readers.remove(slot)
            slot.source = None

    def GetNumConnections(self) -> int:
        return len(self._readers)

    def GetConnection(self, index: int) -> IInputSlot:
        return self._readers[index]

    __len__, __getitem__ = GetNumConnections, GetConnection

    def SetTensorInfo(self, tensorInfo: TensorInfo) -> None:
        self._info = TensorInfo(tensorInfo)

    def GetTensorInfo(self) -> TensorInfo:
        return TensorInfo(self._info or ())

    def IsTensorInfoSet(self) -> bool:
        return self._info is not None

    def CalculateIndexOnOwner(self) -> int:
        return self.index

    def GetOwningLayerGuid(self) -> int:
        return self.owner.GetGuid()


class IConnectableLayer:
    def __init__(self, kind: str, name: str, fields: dict[str, Any]) -> None:
        self.kind, self.fields = kind, fields
        self._name, self._guid = name, next(_guids)
        inputs, outputs = _slot_counts(kind, fields)
        self._inputs = [IInputSlot() for _ in range(inputs)]
        self._outputs = [IOutputSlot(self, n) for n in range(outputs)]

    def GetName(self) -> str:
        return self._name

    def GetGuid(self) -> int:
        return self._guid

    def GetNumInputSlots(self) -> int:
        return len(self._inputs)

    def GetNumOutputSlots(self) -> int:
        return len(self._outputs)

    def GetInputSlot(self, index: int) -> IInputSlot:
        return self._inputs[index]

    def GetOutputSlot(self, index: int) -> IOutputSlot:
        return self._outputs[index]

    def as_table(self, indices: Mapping[IConnectableLayer, int]) -> schema.AnyLayer:
        inputs, outputs, label = [], [], f"the {self.kind} layer {self._name!r}"
        for n, source in enumerate(slot.source for slot in self._inputs):
            if source is None or source.owner not in indices:
                raise ArmNNError(f"input slot {n} of {label} is not connected in this network")
            inputs.append(
                schema.InputSlot(index=n, connection=(indices[source.owner], source.index))
            )
        for n, slot in enumerate(self._outputs):
            if slot.GetNumConnections() and not slot.IsTensorInfoSet():
                raise ArmNNError(f"output slot {n} of {label} has no TensorInfo")
            outputs.append(schema.OutputSlot(index=n, tensor_info=slot.GetTensorInfo().as_table()))
        fields = dict(self.fields)
        if self.kind == "DepthwiseConvolution2d" and "weights" in fields:
            fields["weights"] = self._depthwise_weights(label)
        base = schema.Base(
            index=indices[self], name=self._name, input_slots=inputs, output_slots=outputs
        )
        return schema.make_layer(self.kind, base, **fields)

    def _depthwise_weights(self, label: str) -> schema.ConstTensor:
        """The weights as `[1, height, width, outputs]`.

        Early Arm NN releases took `[multiplier, inputs, height, width]`, which is converted.
        """
        tensor: schema.ConstTensor = self.fields["weights"]
        array, shape = array_of(tensor), self._outputs[0].GetTensorInfo().GetShape()
        if array.ndim != 4 or len(shape) != 4:
            return tensor
        outputs = shape[1 if self.fields["descriptor"].data_layout == "NCHW" else 3]
        if array.shape[0] * array.shape[1] != outputs:
            return tensor
        moved = np.reshape(array.transpose(2, 3, 1, 0), (1, *array.shape[2:], outputs))
        if (array.shape[0], array.shape[3]) == (1, outputs) and not np.array_equal(moved, array):
            raise ArmNNError(
                f"the weights of {label}, {list(array.shape)}, fit both of Arm NN's layouts: "
                "connect a Constant layer of [1, height, width, outputs] to input slot 1"
            )
        info = schema.TensorInfo(**{**vars(tensor.info), "dimensions": moved.shape})
        return const_tensor(moved, info)


def _slot_counts(kind: str, fields: Mapping[str, Any]) -> tuple[int, int]:
    descriptor: Any = fields.get("descriptor")
    if kind in _WEIGHTED and "weights" not in fields:
        return 2 + descriptor.bias_enabled, 1
    if kind in ("Concat", "Merger"):
        return len(descriptor.view_origins), 1
    if kind == "Splitter":
        return 1, len(descriptor.view_sizes)
    if kind in ("Stack", "StandIn"):
        return descriptor.num_inputs, getattr(descriptor, "num_outputs", 1)
    return _SLOTS.get(kind, (1, 1))


class INetwork:
    """Has a method `Add<Kind>Layer` for each layer type, such as `AddConvolution2dLayer`.

    The arguments are a binding id or a descriptor, if the layer type has one, then any constant
    tensors that the layer holds, and then an optional name.
    """

    def __init__(self, parsed: SerializedNetwork | None = None) -> None:
        self.parsed = parsed
        self._layers: list[IConnectableLayer] = []

    def __getattr__(self, method: str) -> Callable[..., IConnectableLayer]:
        kind = method.removeprefix("Add").removesuffix("Layer")
        if method != f"Add{kind}Layer" or kind not in schema.KINDS:
            raise AttributeError(f"'INetwork' object has no attribute {method!r}")
        return functools.partial(self._add, kind)

    def _add(
        self, kind: str, /, *arguments: Any, name: str = "", **named: Any
    ) -> IConnectableLayer:
        if self.parsed:
            raise ArmNNError("layers cannot be added to a network from a parser")
        wanted = {n: f for n, f in schema.KINDS[kind].fields.items() if n != "base"}
        fields = {
            key: named.pop(key).as_table()
            for key in wanted
            if isinstance(named.get(key), ConstTensor)
        }
        # PyArmNN's keyword for the descriptor differs by layer, so arguments are matched by type.
        for item in (*arguments, *named.values()):
            field: Any = next((wanted[key] for key in wanted if key not in fields), None)
            if isinstance(item, str):
                name = item
            elif isinstance(item, Descriptor | ConcatDescriptor) and field:
                fields[field.name] = item.as_table(field.kind)
            elif isinstance(item, ConstTensor) and field and field.kind is schema.ConstTensor:
                fields[field.name] = item.as_table()
            elif isinstance(item, int) and "binding" in wanted:
                fields["binding_id"] = item
            elif item is not None:
                raise TypeError(f"Add{kind}Layer takes {[*wanted, 'name']}, but got {item!r}")
        if "descriptor" in wanted and "descriptor" not in fields and kind != "Gather":
            raise TypeError(f"Add{kind}Layer needs a descriptor")
        self._layers.append(IConnectableLayer(kind, name or "", fields))
        return self._layers[-1]

    def serialize(self) -> bytes:
        indices = {layer: n for n, layer in enumerate(self._layers)}
        ids = {}
        for kind in ("Input", "Output"):
            found = [each.fields.get("binding_id", 0) for each in indices if each.kind == kind]
            if len(set(found)) != len(found):
                raise ArmNNError(f"the {kind} layers' binding ids must differ, but are {found}")
            ids[f"{kind.lower()}_ids"] = found
        features = schema.Features(binding_ids_scheme=1, weights_layout_scheme=1)
        layers = [layer.as_table(indices) for layer in indices]
        return encode(schema.Network(layers=layers, features=features, **ids), IDENTIFIER)
