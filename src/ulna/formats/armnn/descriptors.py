"""The tables of the layers' parameters. Fields have Arm NN's C++ member names, in snake case."""

from __future__ import annotations

from ulna.flatbuffers import Bool, Child, Children, Choice, Float, Int, Numbers, Table


def _layout(default: str = "NHWC") -> Choice:
    return Choice("b", "NHWC NCHW NDHWC NCDHW", default)


def _size(default: int = 0) -> Int:
    return Int("I", default)


class Activation(Table):
    function = Choice(
        "b",
        "Sigmoid TanH Linear ReLu BoundedReLu SoftReLu LeakyReLu "
        "Abs Sqrt Square Elu HardSwish Gelu",
    )
    a, b = Float(), Float()


class ArgMinMax(Table):
    function = Choice("b", "Min Max")
    axis = Int()


class BatchMatMul(Table):
    transpose_x, transpose_y, adjoint_x, adjoint_y = Bool(), Bool(), Bool(), Bool()
    data_layout_x, data_layout_y = _layout("NCHW"), _layout("NCHW")


class BatchNormalization(Table):
    eps = Float()
    data_layout = _layout()


class BatchToSpaceNd(Table):
    block_shape, crops = Numbers("I"), Numbers("I")
    data_layout = _layout()


class Blocks(Table):
    block_size = _size()
    data_layout = _layout()


class ChannelShuffle(Table):
    axis, num_groups = _size(), _size()


class Comparison(Table):
    operation = Choice("b", "Equal Greater GreaterOrEqual Less LessOrEqual NotEqual")


class _Padded(Table):
    pad_left, pad_right, pad_top, pad_bottom = _size(), _size(), _size(), _size()


class Convolution2d(_Padded):
    stride_x, stride_y = _size(), _size()
    dilation_x, dilation_y = _size(1), _size(1)
    bias_enabled = Bool()
    data_layout = _layout("NCHW")


class Convolution3d(_Padded):
    pad_front, pad_back = _size(), _size()
    stride_x, stride_y, stride_z = _size(), _size(), _size()
    dilation_x, dilation_y, dilation_z = _size(1), _size(1), _size(1)
    bias_enabled = Bool()
    data_layout = _layout("NDHWC")


class TransposeConvolution2d(_Padded):
    stride_x, stride_y = _size(), _size()
    bias_enabled = Bool()
    data_layout = _layout("NCHW")


class DetectionPostProcess(Table):
    max_detections, max_classes_per_detection, detections_per_class = _size(), _size(), _size()
    nms_score_threshold, nms_iou_threshold = Float(), Float()
    num_classes = _size()
    use_regular_nms = Bool()
    scale_x, scale_y, scale_w, scale_h = Float(), Float(), Float(), Float()


class ElementwiseBinary(Table):
    operation = Choice("b", "Add Div Maximum Minimum Mul Sub SqDiff Power FloorDiv")


class ElementwiseUnary(Table):
    operation = Choice("b", "Abs Rsqrt Sqrt Exp Neg LogicalNot Log Sin Ceil")


class Fill(Table):
    value = Float()


class FullyConnected(Table):
    bias_enabled, transpose_weight_matrix, constant_weights = Bool(), Bool(), Bool(True)


class Gather(Table):
    axis = Int()


class InstanceNormalization(Table):
    gamma, beta, eps = Float(), Float(), Float()
    data_layout = _layout()


class L2Normalization(Table):
    data_layout = _layout("NCHW")
    eps = Float(default=1e-12)


class LogicalBinary(Table):
    operation = Choice("b", "LogicalAnd LogicalOr")


class LogSoftmax(Table):
    beta = Float(default=1.0)
    axis = Int(default=-1)


class Lstm(Table):
    activation_func = _size()
    clipping_thres_cell, clipping_thres_proj = Float(), Float()
    cifg_enabled = Bool(True)
    peephole_enabled, projection_enabled, layer_norm_enabled = Bool(), Bool(), Bool()


class UnidirectionalSequenceLstm(Lstm):
    time_major = Bool()


class QLstm(Table):
    cifg_enabled = Bool(True)
    peephole_enabled, projection_enabled, layer_norm_enabled = Bool(), Bool(), Bool()
    cell_clip, projection_clip = Float(), Float()
    input_intermediate_scale, forget_intermediate_scale = Float(), Float()
    cell_intermediate_scale, output_intermediate_scale = Float(), Float()
    hidden_state_zero_point = Int()
    hidden_state_scale = Float()


class Mean(Table):
    axis = Numbers("I")
    keep_dims = Bool()


class Normalization(Table):
    norm_channel_type = Choice("b", "Across Within")
    norm_method_type = Choice("b", "LocalBrightness LocalContrast")
    norm_size = _size()
    alpha, beta, k = Float(), Float(), Float()
    data_layout = _layout("NCHW")


class Coordinates(Table):
    data = Numbers("I")


class Origins(Table):
    concat_axis, num_views, num_dimensions = _size(), _size(), _size()
    view_origins = Children(Coordinates)


class Views(Table):
    origins = Child(Origins)
    view_sizes = Children(Coordinates)
    has_axis = Bool()
    axis = Int()


class Pad(Table):
    pad_list = Numbers("I")
    pad_value = Float()
    padding_mode = Choice("b", "Constant Reflect Symmetric")


class Permutation(Table):
    dim_mappings = Numbers("I")


class _Pooling(Table):
    pool_type = Choice("b", "Max Average L2")
    pad_left, pad_right, pad_top, pad_bottom = _size(), _size(), _size(), _size()


class Pooling2d(_Pooling):
    pool_width, pool_height = _size(), _size()
    stride_x, stride_y = _size(), _size()
    output_shape_rounding = Choice("b", "Floor Ceiling")
    padding_method = Choice("b", "IgnoreValue Exclude")
    data_layout = _layout()


class Pooling3d(_Pooling):
    pad_front, pad_back = _size(), _size()
    pool_width, pool_height, pool_depth = _size(), _size(), _size()
    stride_x, stride_y, stride_z = _size(), _size(), _size()
    output_shape_rounding = Choice("b", "Floor Ceiling")
    padding_method = Choice("b", "IgnoreValue Exclude")
    data_layout = _layout()


class Reduce(Table):
    keep_dims = Bool()
    v_axis = Numbers("I")
    reduce_operation = Choice("b", "Sum Max Mean Min Prod")


class Reshape(Table):
    # Signed, because a size that is to be inferred is stored as -1.
    target_shape = Numbers("i")


class Resize(Table):
    target_height, target_width = _size(), _size()
    method = Choice("b", "NearestNeighbor Bilinear")
    data_layout = _layout()
    align_corners, half_pixel_centers = Bool(), Bool()


class ResizeBilinear(Table):
    target_width, target_height = _size(), _size()
    data_layout = _layout()
    align_corners, half_pixel_centers = Bool(), Bool()


class ScatterNd(Table):
    function = Choice("b", "Update Add Sub Max Min Mul")
    input_enabled = Bool(True)
    axis = Int()
    axis_enabled = Bool()


class Slice(Table):
    begin, size = Numbers("I"), Numbers("I")


class Softmax(Table):
    beta = Float()
    axis = Int(default=-1)


class SpaceToBatchNd(Table):
    block_shape, pad_list = Numbers("I"), Numbers("I")
    data_layout = _layout()


class Stack(Table):
    axis, num_inputs = _size(), _size()
    input_shape = Numbers("I")


class StandIn(Table):
    num_inputs, num_outputs = _size(), _size()


class StridedSlice(Table):
    begin, end, stride = Numbers(), Numbers(), Numbers()
    begin_mask, end_mask, shrink_axis_mask = Int(), Int(), Int()
    ellipsis_mask, new_axis_mask = Int(), Int()
    data_layout = _layout()


class Tile(Table):
    multiples = Numbers("I")


# For each spatial axis, outermost first: the suffixes of its fields for size, step and padding.
AXES = (
    ("depth", "z", "front", "back"),
    ("height", "y", "top", "bottom"),
    ("width", "x", "left", "right"),
)
