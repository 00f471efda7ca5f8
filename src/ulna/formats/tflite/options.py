"""The operators' option tables. Those that have no fields need no declaration."""

from ulna.flatbuffers import Bool, Choice, Float, Int, Numbers, Table, Text, Unused, Vector, ignored

TENSOR_TYPES = (
    "FLOAT32 FLOAT16 INT32 UINT8 INT64 STRING BOOL INT16 COMPLEX64 INT8 FLOAT64 COMPLEX128 UINT64 "
    "RESOURCE VARIANT UINT32 UINT16 INT4 BFLOAT16 INT2 UINT4 FLOAT8_E4M3FN FLOAT8_E5M2"
)
_ACTIVATIONS = "NONE RELU RELU_N1_TO_1 RELU6 TANH SIGN_BIT"
_PADDINGS = "SAME VALID"


class ActivationOptions(Table):
    """Options that begin with a fused activation."""

    fused_activation_function = Choice("b", _ACTIVATIONS)


class WindowOptions(Table):
    """Options that begin with a two-dimensional window's padding and strides."""

    padding = Choice("b", _PADDINGS)
    stride_w = Int()
    stride_h = Int()


class Conv2DOptions(WindowOptions):
    fused_activation_function = Choice("b", _ACTIVATIONS)
    dilation_w_factor = Int(default=1)
    dilation_h_factor = Int(default=1)
    quantized_bias_type = Unused()


class DepthwiseConv2DOptions(WindowOptions):
    depth_multiplier = ignored(Int())  # It follows from the shapes, and some files have it wrong.
    fused_activation_function = Choice("b", _ACTIVATIONS)
    dilation_w_factor = Int(default=1)
    dilation_h_factor = Int(default=1)


class TransposeConvOptions(WindowOptions):
    fused_activation_function = Choice("b", _ACTIVATIONS)
    quantized_bias_type = Unused()


class Pool2DOptions(WindowOptions):
    filter_width = Int()
    filter_height = Int()
    fused_activation_function = Choice("b", _ACTIVATIONS)


class Conv3DOptions(Table):
    padding = Choice("b", _PADDINGS)
    stride_d = Int()
    stride_w = Int()
    stride_h = Int()
    fused_activation_function = Choice("b", _ACTIVATIONS)
    dilation_d_factor = Int(default=1)
    dilation_w_factor = Int(default=1)
    dilation_h_factor = Int(default=1)


# Ulna decides for itself how a dynamic-range layer quantizes its input, so it ignores
# `asymmetric_quantize_inputs` here and below.
class FullyConnectedOptions(ActivationOptions):
    weights_format = Choice("b", "DEFAULT SHUFFLED4x16INT8")
    keep_num_dims = Bool()
    asymmetric_quantize_inputs = ignored(Bool())
    quantized_bias_type = Unused()
    quant_spec = Vector()


class BatchMatMulOptions(Table):
    adj_x = Bool()
    adj_y = Bool()
    asymmetric_quantize_inputs = Unused()


class AddOptions(ActivationOptions):
    pot_scale_int16 = Bool(True)


class SubOptions(AddOptions):
    pass


class MulOptions(ActivationOptions):
    pass


class DivOptions(ActivationOptions):
    pass


class L2NormOptions(ActivationOptions):
    pass


class SVDFOptions(Table):
    rank = Int()
    fused_activation_function = Choice("b", _ACTIVATIONS)
    asymmetric_quantize_inputs = Unused()


class RNNOptions(ActivationOptions):
    asymmetric_quantize_inputs = Unused()


class SequenceRNNOptions(Table):
    time_major = Bool()
    fused_activation_function = Choice("b", _ACTIVATIONS)
    asymmetric_quantize_inputs = Unused()


class BidirectionalSequenceRNNOptions(Table):
    time_major = Bool()
    fused_activation_function = Choice("b", _ACTIVATIONS)
    merge_outputs = Bool()
    asymmetric_quantize_inputs = Unused()


class ClipOptions(ActivationOptions):
    """The leading fields of every LSTM's options."""

    cell_clip = Float()
    proj_clip = Float()


class LSTMOptions(ClipOptions):
    kernel_type = Choice("b", "FULL BASIC")
    asymmetric_quantize_inputs = Unused()


class UnidirectionalSequenceLSTMOptions(ClipOptions):
    time_major = Bool()
    asymmetric_quantize_inputs = Unused()
    diagonal_recurrent_tensors = Bool()


class BidirectionalSequenceLSTMOptions(ClipOptions):
    merge_outputs = Bool()
    time_major = Bool(True)
    asymmetric_quantize_inputs = Unused()


class LSHProjectionOptions(Table):
    type = Choice("b", "UNKNOWN SPARSE DENSE")


class SoftmaxOptions(Table):
    beta = Float()


class ConcatenationOptions(Table):
    axis = Int()
    fused_activation_function = Choice("b", _ACTIVATIONS)


class LocalResponseNormalizationOptions(Table):
    radius = Int()
    bias = Float()
    alpha = Float()
    beta = Float()


class ResizeBilinearOptions(Table):
    deprecated = Unused(2)
    align_corners = Bool()
    half_pixel_centers = Bool()


class ResizeNearestNeighborOptions(Table):
    align_corners = Bool()
    half_pixel_centers = Bool()


class ReshapeOptions(Table):
    new_shape = Numbers()


class SpaceToDepthOptions(Table):
    block_size = Int()


class DepthToSpaceOptions(SpaceToDepthOptions):
    pass


class EmbeddingLookupSparseOptions(Table):
    combiner = Choice("b", "SUM MEAN SQRTN")


class GatherOptions(Table):
    axis = Int()
    batch_dims = Int()


class ReducerOptions(Table):
    keep_dims = Bool()


class SqueezeOptions(Table):
    squeeze_dims = Numbers()


class SplitOptions(Table):
    num_splits = Int()


class SplitVOptions(SplitOptions):
    pass


class StridedSliceOptions(Table):
    begin_mask = Int()
    end_mask = Int()
    ellipsis_mask = Int()
    new_axis_mask = Int()
    shrink_axis_mask = Int()
    offset = Bool()


# The reader does not need the next six tables: the tensors declare their own types, and indices are
# always checked.
class CastOptions(Table):
    in_data_type = Unused()
    out_data_type = Unused()


class ArgMaxOptions(Table):
    output_type = ignored(Choice("b", TENSOR_TYPES))


class ArgMinOptions(ArgMaxOptions):
    pass


class ShapeOptions(Table):
    out_type = ignored(Choice("b", TENSOR_TYPES))


class UniqueOptions(Table):
    idx_out_type = Unused()


class SparseToDenseOptions(Table):
    validate_indices = Unused()


class FakeQuantOptions(Table):
    min = Float()
    max = Float()
    num_bits = Int()
    narrow_range = Bool()


class PackOptions(Table):
    values_count = Int()
    axis = Int()


class UnpackOptions(Table):
    num = Int()
    axis = Int()


class OneHotOptions(Table):
    axis = Int()


class LeakyReluOptions(Table):
    alpha = Float()


class MirrorPadOptions(Table):
    mode = Choice("b", "REFLECT SYMMETRIC")


class ReverseSequenceOptions(Table):
    seq_dim = Int()
    batch_dim = Int()


class IfOptions(Table):
    then_subgraph_index = Int()
    else_subgraph_index = Int()


class WhileOptions(Table):
    cond_subgraph_index = Int()
    body_subgraph_index = Int()


class CallOnceOptions(Table):
    init_subgraph_index = Int()


class CumsumOptions(Table):
    exclusive = Bool()
    reverse = Bool()


class VarHandleOptions(Table):
    container = Text()
    shared_name = Text()


class RandomOptions(Table):
    seed = Int("q")
    seed2 = Int("q")


class BucketizeOptions(Table):
    boundaries = Vector("f")


class GeluOptions(Table):
    approximate = Bool()


class ReduceWindowOptions(Table):
    reduce_function = Choice("i", "UNSUPPORTED ADD MUL MINIMUM MAXIMUM ALL ANY")


class StableHLOCompositeOptions(Table):
    name = Unused()
    decomposition_subgraph_index = Int()
    composite_attributes = Unused()
    composite_attributes_format = Unused()
    version = Unused()


class StablehloScatterOptions(Table):
    indices_are_sorted = Unused()
    update_window_dims = Numbers("q")
    inserted_window_dims = Numbers("q")
    scatter_dims_to_operand_dims = Numbers("q")
    index_vector_dim = Int("q")
    unique_indices = Unused()
    update_computation_subgraph_index = Int()


class StablehloPadOptions(Table):
    edge_padding_low = Numbers("q")
    edge_padding_high = Numbers("q")
    interior_padding = Numbers("q")


class StablehloReduceWindowOptions(Table):
    window_dimensions = Numbers("q")
    window_strides = Numbers("q")
    base_dilations = Numbers("q")
    window_dilations = Numbers("q")
    padding = Numbers("q")
    body_subgraph_index = Int()


class StablehloGatherOptions(Table):
    offset_dims = Numbers("q")
    collapsed_slice_dims = Numbers("q")
    start_index_map = Numbers("q")
    index_vector_dim = Int("q")
    slice_sizes = Numbers("q")
    indices_are_sorted = Unused()


BUILTIN_OPTIONS: dict[int, type[Table]] = {
    1: Conv2DOptions,
    2: DepthwiseConv2DOptions,
    4: LSHProjectionOptions,
    5: Pool2DOptions,
    6: SVDFOptions,
    7: RNNOptions,
    8: FullyConnectedOptions,
    9: SoftmaxOptions,
    10: ConcatenationOptions,
    11: AddOptions,
    12: L2NormOptions,
    13: LocalResponseNormalizationOptions,
    14: LSTMOptions,
    15: ResizeBilinearOptions,
    17: ReshapeOptions,
    19: SpaceToDepthOptions,
    20: EmbeddingLookupSparseOptions,
    21: MulOptions,
    23: GatherOptions,
    27: ReducerOptions,
    28: SubOptions,
    29: DivOptions,
    30: SqueezeOptions,
    31: SequenceRNNOptions,
    32: StridedSliceOptions,
    35: SplitOptions,
    37: CastOptions,
    40: ArgMaxOptions,
    49: TransposeConvOptions,
    50: SparseToDenseOptions,
    55: ShapeOptions,
    57: ArgMinOptions,
    58: FakeQuantOptions,
    59: PackOptions,
    61: OneHotOptions,
    64: UnpackOptions,
    69: BidirectionalSequenceLSTMOptions,
    70: BidirectionalSequenceRNNOptions,
    71: UnidirectionalSequenceLSTMOptions,
    74: ResizeNearestNeighborOptions,
    75: LeakyReluOptions,
    77: MirrorPadOptions,
    79: SplitVOptions,
    80: UniqueOptions,
    87: ReverseSequenceOptions,
    92: IfOptions,
    93: WhileOptions,
    94: DepthToSpaceOptions,
    101: BatchMatMulOptions,
    102: CumsumOptions,
    103: CallOnceOptions,
    106: Conv3DOptions,
    111: VarHandleOptions,
    114: RandomOptions,
    115: BucketizeOptions,
    116: GeluOptions,
}
BUILTIN_OPTIONS_2: dict[int, type[Table]] = {
    7: StablehloScatterOptions,
    10: StablehloPadOptions,
    13: StablehloReduceWindowOptions,
    16: StablehloGatherOptions,
    20: ReduceWindowOptions,
    21: StableHLOCompositeOptions,
}
