"""The FlatBuffers schema of a `.tosa` file."""

from __future__ import annotations

from typing import Any

from ulna import flatbuffers as fb

IDENTIFIER = b"TOSA"
# An operator's code is its position here, counted from 1. It is also its tag in the union of
# attribute tables.
OPERATORS = (
    *("ARGMAX", "AVG_POOL2D", "CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "FFT2D", "MATMUL"),
    *("MAX_POOL2D", "RFFT2D", "TRANSPOSE_CONV2D", "CLAMP", "ERF", "SIGMOID", "TANH", "ADD"),
    *("ARITHMETIC_RIGHT_SHIFT", "BITWISE_AND", "BITWISE_OR", "BITWISE_XOR", "INTDIV"),
    *("LOGICAL_AND", "LOGICAL_LEFT_SHIFT", "LOGICAL_RIGHT_SHIFT", "LOGICAL_OR", "LOGICAL_XOR"),
    *("MAXIMUM", "MINIMUM", "MUL", "POW", "SUB", "TABLE", "ABS", "BITWISE_NOT", "CEIL", "CLZ"),
    *("COS", "EXP", "FLOOR", "LOG", "LOGICAL_NOT", "NEGATE", "RECIPROCAL", "RSQRT", "SIN"),
    *("SELECT", "EQUAL", "GREATER", "GREATER_EQUAL", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX"),
    *("REDUCE_MIN", "REDUCE_PRODUCT", "REDUCE_SUM", "CONCAT", "PAD", "RESHAPE", "REVERSE"),
    *("SLICE", "TILE", "TRANSPOSE", "GATHER", "SCATTER", "RESIZE", "CAST", "RESCALE", "CONST"),
    *("IDENTITY", "CUSTOM", "COND_IF", "WHILE_LOOP", "VARIABLE", "VARIABLE_WRITE"),
    *("VARIABLE_READ", "CONST_SHAPE"),
)
# The last six were added after TOSA 1.0. They are listed so that an error can name them.
TYPES = (
    "UNKNOWN BOOL INT4 INT8 INT16 INT32 INT48 FP32 FP16 BF16 SHAPE FP8E4M3 FP8E5M2 "
    "FP6E2M3 FP6E3M2 FP4E2M1 FP8UE8M0 INT64 MXINT8"
)

_FIELDS: dict[str, Any] = {
    "acc_type": lambda: fb.Choice("I", TYPES),
    "axis": fb.Int,
    "mode": lambda: fb.Choice("I", "UNKNOWN NEAREST BILINEAR"),
    "nan_mode": lambda: fb.Choice("I", "UNKNOWN PROPAGATE IGNORE"),
    "rounding_mode": lambda: fb.Choice("I", "UNKNOWN SINGLE_ROUND INEXACT_ROUND DOUBLE_ROUND"),
    **dict.fromkeys(("dilation", "kernel", "out_pad", "pad", "perms", "stride"), fb.Numbers),
    **dict.fromkeys(("min_val", "max_val", "implementation_attrs"), lambda: fb.Vector(align=8)),
    **dict.fromkeys(("input_unsigned", "output_unsigned", "per_channel", "scale32"), fb.Bool),
    **dict.fromkeys(("inverse", "local_bound", "round"), fb.Bool),
    **dict.fromkeys(("then_graph", "else_graph", "cond_graph", "body_graph"), fb.Text),
    **dict.fromkeys(("operator_name", "domain_name"), fb.Text),
}
_ATTRIBUTE_FIELDS = {
    **dict.fromkeys(("ARGMAX", "REDUCE_MAX", "REDUCE_MIN"), "axis nan_mode"),
    **dict.fromkeys(("REDUCE_ALL", "REDUCE_ANY", "REDUCE_PRODUCT", "REDUCE_SUM"), "axis"),
    **dict.fromkeys(("CONCAT", "REVERSE"), "axis"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "nan_mode"),
    **dict.fromkeys(
        ("CONV2D", "CONV3D", "DEPTHWISE_CONV2D"), "pad stride dilation local_bound acc_type"
    ),
    "ARITHMETIC_RIGHT_SHIFT": "round",
    "AVG_POOL2D": "kernel stride pad acc_type",
    "CLAMP": "min_val max_val nan_mode",
    "COND_IF": "then_graph else_graph",
    "CUSTOM": "operator_name domain_name implementation_attrs",
    "FFT2D": "inverse local_bound",
    "MAX_POOL2D": "kernel stride pad nan_mode",
    "RESCALE": "scale32 rounding_mode per_channel input_unsigned output_unsigned",
    "RESIZE": "mode",
    "RFFT2D": "local_bound",
    "TRANSPOSE": "perms",
    "TRANSPOSE_CONV2D": "out_pad stride local_bound acc_type",
    "WHILE_LOOP": "cond_graph body_graph",
}
ATTRIBUTES: dict[str, type[fb.Table]] = {
    kind: type(
        kind, (fb.Table,), {n: _FIELDS[n]() for n in _ATTRIBUTE_FIELDS.get(kind, "").split()}
    )
    for kind in OPERATORS
}


class Version(fb.Table):
    major = fb.Int(default=-1)
    minor = fb.Int(default=-1)
    patch = fb.Int(default=-1)
    draft = fb.Bool(default=True)


class Tensor(fb.Table):
    name = fb.Text()
    shape = fb.Numbers()
    type = fb.Choice("I", TYPES)
    data = fb.Vector(align=8)
    variable = fb.Bool()
    is_unranked = fb.Bool()
    variable_name = fb.Text()
    offset = fb.Int("Q")
    size = fb.Int("Q")


class Shape(fb.Table):
    name = fb.Text()
    rank = fb.Int("I")
    data = fb.Vector(align=8)


class Location(fb.Table):
    text = fb.Text()


class Operator(fb.Table):
    op = fb.Int("I")
    attribute = fb.Union(list(ATTRIBUTES.values()))
    inputs = fb.Texts()
    outputs = fb.Texts()
    location = fb.Child(Location)


class Block(fb.Table):
    name = fb.Text()
    operators = fb.Children(Operator)
    tensors = fb.Children(Tensor)
    inputs = fb.Texts()
    outputs = fb.Texts()
    shapes = fb.Children(Shape)


class Region(fb.Table):
    name = fb.Text()
    blocks = fb.Children(Block)


class File(fb.Table):
    version = fb.Child(Version)
    regions = fb.Children(Region)


def encode_file(blocks: list[Block]) -> bytes:
    """The bytes of a file in which each block has its own region. The first block is `main`."""
    regions = [Region(name=block.name, blocks=[block]) for block in blocks]
    version = Version(major=1, minor=0, patch=0, draft=False)
    return fb.encode(File(version=version, regions=regions), IDENTIFIER)
