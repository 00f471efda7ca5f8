"""The tables of a `.tflite` file."""

from ulna.flatbuffers import (
    Bool,
    Child,
    Children,
    Choice,
    Int,
    Numbers,
    Table,
    Text,
    Union,
    Unused,
    Vector,
)
from ulna.formats.tflite.options import BUILTIN_OPTIONS, BUILTIN_OPTIONS_2, TENSOR_TYPES


class BlockwiseQuantization(Table):
    scales = Int()
    zero_points = Int()
    block_size = Int()
    block_shape = Numbers()


class QuantizationParameters(Table):
    range = Unused(2)
    scale = Vector("f")
    zero_point = Vector("q")
    details = Union({2: BlockwiseQuantization})
    quantized_dimension = Int()


class Int32Vector(Table):
    values = Vector("i")


class Uint16Vector(Table):
    values = Vector("H")


class Uint8Vector(Table):
    values = Vector("B")


class DimensionMetadata(Table):
    format = Choice("b", "DENSE SPARSE_CSR")
    dense_size = Int()
    array_segments = Union([Int32Vector, Uint16Vector, Uint8Vector])
    array_indices = Union([Int32Vector, Uint16Vector, Uint8Vector])


class SparsityParameters(Table):
    traversal_order = Numbers()
    block_map = Numbers()
    dim_metadata = Children(DimensionMetadata)


class Tensor(Table):
    shape = Numbers()
    type = Choice("b", TENSOR_TYPES)
    buffer = Int("I")
    name = Text()
    quantization = Child(QuantizationParameters)
    is_variable = Bool()
    sparsity = Child(SparsityParameters)
    shape_signature = Numbers()
    has_rank = Bool()
    variant_tensors = Unused()
    external_buffer = Int("I")


class OperatorCode(Table):
    deprecated_builtin_code = Int("b")
    custom_code = Text()
    version = Int(default=1)
    builtin_code = Int()


class Operator(Table):
    opcode_index = Int("I")
    inputs = Numbers()
    outputs = Numbers()
    builtin_options = Union(BUILTIN_OPTIONS)
    custom_options = Vector()
    custom_options_format = Unused()
    mutating_variable_inputs = Unused()
    intermediates = Numbers()
    large_custom_options_offset = Int("Q")
    large_custom_options_size = Int("Q")
    builtin_options_2 = Union(BUILTIN_OPTIONS_2)


class SubGraph(Table):
    tensors = Children(Tensor)
    inputs = Numbers()
    outputs = Numbers()
    operators = Children(Operator)
    name = Text()


class Buffer(Table):
    data = Vector(align=16)
    offset = Int("Q")
    size = Int("Q")


class Metadata(Table):
    name = Text()
    buffer = Int("I")


class TensorMap(Table):
    name = Text()
    tensor_index = Int("I")


class SignatureDef(Table):
    inputs = Children(TensorMap)
    outputs = Children(TensorMap)
    signature_key = Text()
    deprecated = Unused()
    subgraph_index = Int("I")


class Model(Table):
    version = Int("I")
    operator_codes = Children(OperatorCode)
    subgraphs = Children(SubGraph)
    description = Text()
    buffers = Children(Buffer)
    metadata_buffer = Unused()
    metadata = Children(Metadata)
    signature_defs = Children(SignatureDef)
