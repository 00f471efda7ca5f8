"""Arm NN's enums. PyArmNN exposes each member as a module-level integer: `DataType_Float32`."""

ENUMS: dict[str, tuple[str, ...]] = {
    name: tuple(members.split())
    for name, members in {
        "ActivationFunction": "Sigmoid TanH Linear ReLu BoundedReLu SoftReLu LeakyReLu Abs Sqrt "
        "Square Elu HardSwish Gelu",
        "ArgMinMaxFunction": "Min Max",
        "BinaryOperation": "Add Div Maximum Minimum Mul Sub SqDiff Power FloorDiv",
        "ComparisonOperation": "Equal Greater GreaterOrEqual Less LessOrEqual NotEqual",
        "DataLayout": "- NCHW NHWC NDHWC NCDHW",
        "DataType": "Float16 Float32 QAsymmU8 Signed32 Boolean QSymmS16 QSymmS8 QAsymmS8 BFloat16 "
        "Signed64",
        "LogicalBinaryOperation": "LogicalAnd LogicalOr",
        "MemorySource": "Undefined Malloc DmaBuf - DmaBufProtected",
        "NormalizationAlgorithmChannel": "Across Within",
        "NormalizationAlgorithmMethod": "LocalBrightness LocalContrast",
        "OutputShapeRounding": "Floor Ceiling",
        "PaddingMethod": "IgnoreValue Exclude",
        "PaddingMode": "Constant Reflect Symmetric",
        "PoolingAlgorithm": "Max Average L2",
        "ProfilingDetailsMethod": "Undefined DetailsWithEvents DetailsOnly",
        "ReduceOperation": "Sum Max Mean Min Prod",
        "ResizeMethod": "Bilinear NearestNeighbor",
        "ScatterNdFunction": "Update Add Sub Max Min Mul",
        "ShapeInferenceMethod": "ValidateOnly InferAndValidate",
        "UnaryOperation": "Abs Exp Sqrt Rsqrt Neg LogicalNot Log Sin Ceil",
    }.items()
}
# A member's value is its position. A dash marks a value that no member has.
CONSTANTS = {
    f"{name}_{member}": number
    for name, members in ENUMS.items()
    for number, member in enumerate(members)
    if member != "-"
}
