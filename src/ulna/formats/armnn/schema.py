"""The FlatBuffers tables of a `.armnn` file. Its enums' values differ from Arm NN's C++ enums."""

from __future__ import annotations

from typing import Any, ClassVar

from ulna.flatbuffers import (
    Bool,
    Child,
    Children,
    Choice,
    Float,
    Int,
    Numbers,
    Struct,
    Table,
    Text,
    Union,
    Vector,
)
from ulna.formats.armnn import descriptors as d

UNSPECIFIED, SPECIFIED, SCALAR = range(3)


class TensorInfo(Table):
    dimensions = Numbers("I")
    data_type = Choice(
        "b",
        "Float16 Float32 QuantisedAsymm8 Signed32 Boolean QuantisedSymm16 "
        "QAsymmU8 QSymmS16 QAsymmS8 QSymmS8 Signed64",
    )
    quantization_scale = Float(default=1.0)
    quantization_offset = Int()
    quantization_scales = Numbers("f")
    quantization_dim = Int("I")
    dimensionality = Int("I", SPECIFIED)
    dimension_specificity = Numbers("?")
    is_constant = Bool()


# A constant's elements are stored as integers of the same width, whatever their type.
DATA: dict[int, type[Table]] = {
    width: type(f"Data{width}", (Table,), {"data": Vector(code, align=max(width, 4))})
    for width, code in ((1, "b"), (2, "h"), (4, "i"), (8, "q"))
}


class _Data(Union):
    def tag(self, table: Table) -> int:
        """Release 20.08 omits the union's tag for QAsymmS8, so a missing tag means bytes."""
        return super().tag(table) or 1


class ConstTensor(Table):
    info = Child(TensorInfo)
    data = _Data(list(DATA.values()))


class InputSlot(Table):
    index = Int("I")
    connection = Struct("I", 2)  # The source layer's index, and its output slot.
    is_overridden = Bool()
    overridden_tensor_info = Child(TensorInfo)


class OutputSlot(Table):
    index = Int("I")
    tensor_info = Child(TensorInfo)


class Base(Table):
    index = Int("I")
    name = Text()
    layer_type = Int("I")
    input_slots = Children(InputSlot)
    output_slots = Children(OutputSlot)


class Binding(Table):
    base = Child(Base)
    binding_id = Int()


def _tensors(names: str) -> dict[str, Child[ConstTensor]]:
    return {name: Child(ConstTensor) for name in names.split()}


def _lstm_parameters(name: str, fields: str) -> type[Table]:
    return type(name, (Table,), dict(_tensors(fields)))


_ALWAYS = """
    input_to_forget_weights input_to_cell_weights input_to_output_weights
    recurrent_to_forget_weights recurrent_to_cell_weights recurrent_to_output_weights
    forget_gate_bias cell_bias output_gate_bias input_to_input_weights recurrent_to_input_weights
"""
_NORMS = """
    input_layer_norm_weights forget_layer_norm_weights cell_layer_norm_weights
    output_layer_norm_weights
"""
LstmParameters = _lstm_parameters(
    "LstmParameters",
    f"""{_ALWAYS} cell_to_input_weights input_gate_bias projection_weights projection_bias
    cell_to_forget_weights cell_to_output_weights {_NORMS}""",
)
QLstmParameters = _lstm_parameters(
    "QLstmParameters",
    f"""{_ALWAYS} input_gate_bias projection_weights projection_bias
    cell_to_input_weights cell_to_forget_weights cell_to_output_weights {_NORMS}""",
)
QuantizedLstmParameters = _lstm_parameters(
    "QuantizedLstmParameters",
    """input_to_input_weights input_to_forget_weights input_to_cell_weights input_to_output_weights
    recurrent_to_input_weights recurrent_to_forget_weights recurrent_to_cell_weights
    recurrent_to_output_weights input_gate_bias forget_gate_bias cell_bias output_gate_bias""",
)


class Layer(Table):
    """The base of the layers' tables, which `_kind` makes.

    Each has a `base`, or for Input and Output a `binding` that contains one. Any `descriptor` and
    embedded tensors follow.
    """

    kind: ClassVar[str]


def _kind(
    name: str,
    descriptor: type[Table] | None = None,
    tensors: str = "",
    parameters: type[Table] | None = None,
) -> type[Layer]:
    bound = name in ("Input", "Output")
    fields: dict[str, Any] = {"binding": Child(Binding)} if bound else {"base": Child(Base)}
    fields |= {"descriptor": Child(descriptor)} if descriptor else {}
    fields |= {"parameters": Child(parameters)} if parameters else _tensors(tensors)
    return type(f"{name}Layer", (Layer,), {"kind": name, **fields})


# In the order of the schema's union. Releases have only ever appended to it.
_UNION = (
    _kind("Activation", d.Activation),
    _kind("Addition"),
    _kind("BatchToSpaceNd", d.BatchToSpaceNd),
    _kind("BatchNormalization", d.BatchNormalization, "mean variance beta gamma"),
    _kind("Constant", None, "input"),
    _kind("Convolution2d", d.Convolution2d, "weights biases"),
    _kind("DepthwiseConvolution2d", d.Convolution2d, "weights biases"),
    _kind("FullyConnected", d.FullyConnected, "weights biases"),
    *map(_kind, ("Input", "Multiplication", "Output")),
    _kind("Permute", d.Permutation),
    _kind("Pooling2d", d.Pooling2d),
    _kind("Reshape", d.Reshape),
    _kind("Softmax", d.Softmax),
    _kind("SpaceToBatchNd", d.SpaceToBatchNd),
    *map(_kind, ("Division", "Minimum", "Equal", "Maximum")),
    _kind("Normalization", d.Normalization),
    _kind("Pad", d.Pad),
    *map(_kind, ("Rsqrt", "Floor", "Greater")),
    _kind("ResizeBilinear", d.ResizeBilinear),
    _kind("Subtraction"),
    _kind("StridedSlice", d.StridedSlice),
    _kind("Gather", d.Gather),
    _kind("Mean", d.Mean),
    _kind("Merger", d.Origins),
    _kind("L2Normalization", d.L2Normalization),
    _kind("Splitter", d.Views),
    _kind("DetectionPostProcess", d.DetectionPostProcess, "anchors"),
    _kind("Lstm", d.Lstm, parameters=LstmParameters),
    _kind("QuantizedLstm", parameters=QuantizedLstmParameters),
    *map(_kind, ("Quantize", "Dequantize", "Merge", "Switch")),
    _kind("Concat", d.Origins),
    _kind("SpaceToDepth", d.Blocks),
    _kind("Prelu"),
    _kind("TransposeConvolution2d", d.TransposeConvolution2d, "weights biases"),
    _kind("Resize", d.Resize),
    _kind("Stack", d.Stack),
    _kind("Abs"),
    _kind("ArgMinMax", d.ArgMinMax),
    _kind("Slice", d.Slice),
    _kind("DepthToSpace", d.Blocks),
    _kind("InstanceNormalization", d.InstanceNormalization),
    _kind("LogSoftmax", d.LogSoftmax),
    _kind("Comparison", d.Comparison),
    _kind("StandIn", d.StandIn),
    _kind("ElementwiseUnary", d.ElementwiseUnary),
    _kind("Transpose", d.Permutation),
    _kind("QLstm", d.QLstm, parameters=QLstmParameters),
    _kind("Fill", d.Fill),
    _kind("Rank"),
    _kind("LogicalBinary", d.LogicalBinary),
    _kind("Reduce", d.Reduce),
    *map(_kind, ("Cast", "Shape")),
    _kind("UnidirectionalSequenceLstm", d.UnidirectionalSequenceLstm, parameters=LstmParameters),
    _kind("ChannelShuffle", d.ChannelShuffle),
    _kind("Convolution3d", d.Convolution3d),
    _kind("Pooling3d", d.Pooling3d),
    _kind("GatherNd"),
    _kind("BatchMatMul", d.BatchMatMul),
    _kind("ElementwiseBinary", d.ElementwiseBinary),
    _kind("ReverseV2"),
    _kind("Tile", d.Tile),
    _kind("ScatterNd", d.ScatterNd),
)
KINDS = {layer.kind: layer for layer in _UNION}

# `Base.layer_type` numbers the same kinds in another order. From Abs on, the two orders agree.
_FIRST_TYPES = """
    Addition Input Multiplication Output Pooling2d Reshape Softmax Convolution2d
    DepthwiseConvolution2d Activation Permute FullyConnected Constant SpaceToBatchNd BatchToSpaceNd
    Division Minimum Equal Maximum Normalization Pad Rsqrt Floor BatchNormalization Greater
    ResizeBilinear Subtraction StridedSlice Gather Mean Merger L2Normalization Splitter
    DetectionPostProcess Lstm Quantize Dequantize Merge Switch Concat SpaceToDepth Prelu
    TransposeConvolution2d Resize Stack QuantizedLstm
"""
LAYER_TYPES = {kind: n for n, kind in enumerate(dict.fromkeys([*_FIRST_TYPES.split(), *KINDS]))}


class AnyLayer(Table):
    layer = Union(_UNION)


class Features(Table):
    """The version of each of three features of the format. All are 1 in recent files.

    At version 0, respectively: the network's input and output ids are layer indices and not binding
    ids; depthwise weights are `[multiplier, inputs, height, width]`; and weights are embedded in
    their layer's table and are not its inputs.
    """

    binding_ids_scheme = Int("I")
    weights_layout_scheme = Int("I")
    constant_tensors_as_inputs = Int("I")


class Network(Table):
    layers = Children(AnyLayer)
    input_ids, output_ids = Numbers(), Numbers()
    features = Child(Features)


def make_layer(kind: str, base: Base, binding_id: int = 0, **fields: Any) -> AnyLayer:
    base.layer_type = LAYER_TYPES[kind]
    if "binding" in KINDS[kind].fields:
        return AnyLayer(layer=KINDS[kind](binding=Binding(base=base, binding_id=binding_id)))
    return AnyLayer(layer=KINDS[kind](base=base, **fields))


def descriptor_of(kind: str) -> Any:
    """The table of a kind's parameters, or None."""
    return getattr(KINDS[kind].fields.get("descriptor"), "kind", None)
