import numpy as np

from tests.support.tflite_checks import case, fed, typed, x, y
from tests.support.tflite_files import Tensor, options


def reshapes():
    # The target in an input, in the options, in both, as a matrix, and known only to a run.
    in_options = options("Reshape", new_shape=[4, -1])
    yield case("RESHAPE", [x(2, 6), [4, -1]])
    yield case("RESHAPE", [x(2, 6, dtype="qint8")], None, in_options)
    yield case("RESHAPE", [x(2, 6), [3, 4]], None, in_options)
    yield case("RESHAPE", [x(2, 6), [[4, 3]]], None, options("Reshape", new_shape=[4, 3]))
    yield case("RESHAPE", [x(2, 6), fed([-1, 2, 2])])
    yield case("RESHAPE", [x(1, 1), np.zeros(0, "int32")])
    yield case("SQUEEZE", [x(1, 3, 1)], None, options("Squeeze"))
    yield case("SQUEEZE", [x(1, 3, 1)], None, options("Squeeze", squeeze_dims=[-1]))
    yield case("EXPAND_DIMS", [x(2, 3), -1])
    yield case("EXPAND_DIMS", [x(2, 3), fed(1)], y(rank=3))
    yield case("TRANSPOSE", [x(2, 3, 4), fed([1, 2, 0])], y(rank=3))


def rearrangements(kind):
    def tensor(*shape):
        return x(*shape, dtype=kind)

    def results(count):
        return [y(kind) for _ in range(count)]

    yield case("TRANSPOSE", [tensor(2, 3, 4), [2, 0, 1]])
    yield case("BROADCAST_TO", [tensor(3, 1), [2, 3, 4]])
    yield case("TILE", [tensor(2, 3), [2, 3]])
    yield case("REVERSE_V2", [tensor(2, 3, 4), [1, -1]])
    yield case(
        "CONCATENATION", [tensor(2, 3), tensor(2, 1)], None, options("Concatenation", axis=-1)
    )
    yield case("PACK", [tensor(2, 3), tensor(2, 3)], None, options("Pack", values_count=2, axis=-2))
    yield case("SPLIT", [-1, tensor(2, 6)], results(3), options("Split", num_splits=3))
    yield case(
        "SPLIT_V", [tensor(2, 6), [1, -1, 2], 1], results(3), options("SplitV", num_splits=3)
    )
    yield case("UNPACK", [tensor(2, 3, 2)], results(3), options("Unpack", num=3, axis=1))
    yield case("SLICE", [tensor(4, 5), [1, 2], [2, -1]])
    yield case("PAD", [tensor(2, 3), [[1, 0], [2, 3]]])
    value = Tensor(data=np.array([7], typed(kind)["dtype"]), **typed(kind))
    yield case("PADV2", [tensor(2, 3), [[1, 0], [2, 3]], value])
    yield case("PADV2", [tensor(2, 3), [[1, 0], [2, 3]], tensor(1)])
    for mode in ("REFLECT", "SYMMETRIC"):
        yield case(
            "MIRROR_PAD", [tensor(3, 4), [[2, 0], [1, 3]]], None, options("MirrorPad", mode=mode)
        )
    yield case("SPACE_TO_DEPTH", [tensor(1, 4, 6, 2)], None, options("SpaceToDepth", block_size=2))
    yield case("DEPTH_TO_SPACE", [tensor(1, 2, 3, 8)], None, options("DepthToSpace", block_size=2))
    yield case("SPACE_TO_BATCH_ND", [tensor(1, 3, 4, 2), [2, 3], [[1, 0], [0, 2]]])
    yield case("BATCH_TO_SPACE_ND", [tensor(6, 2, 2, 2), [2, 3], [[1, 0], [0, 2]]])
    yield case("DILATE", [tensor(2, 3), [3, 2], tensor()])


def slices():
    for begin, end, strides, masks in [
        ([1, -4, 0], [3, 99, -1], [1, 2, 1], {}),
        ([-1, 3, 0], [-9, 0, 0], [-1, -2, 1], {"end_mask": 4, "begin_mask": 2}),
        ([1, -1], [2, 0], [1, 1], {"shrink_axis_mask": 3}),
        ([0, 0, 1], [0, 0, 2], [1, 1, 1], {"ellipsis_mask": 1, "new_axis_mask": 2}),
        ([1, 1, 2], [2, 3, 2], [1, 1, 1], {"offset": True}),
        ([0, 2, 0], [4, 2, 6], [1, 1, 1], {}),
    ]:
        table = options("StridedSlice", **masks)
        yield case("STRIDED_SLICE", [x(4, 5, 6), begin, end, strides], None, table)
        if "offset" not in masks:  # LiteRT crashes on it.
            yield case("STRIDED_SLICE", [x(4, 5, 6), fed(begin), fed(end), strides], None, table)
    yield case("SLICE", [x(4, 5), fed([1, 2]), [2, 3]])
    yield case("SLICE", [x(4, 5), fed([1, 2]), fed([-1, 2])])
    yield case("PAD", [x(2, 3), fed([[1, 0], [2, 3]], "int64")])
    yield case("SPLIT_V", [x(6), fed([-1, 2]), 0], [y(), y()], options("SplitV", num_splits=2))
    joined = [x(2, dtype="quint8"), x(3, dtype="quint8")]
    yield case("CONCATENATION", joined, y("quint8", 1.5), options("Concatenation"))


def from_shapes():
    yield case("SHAPE", [x(2, 3)], y("int64"), options("Shape", out_type=4))
    yield case("RANK", [x(2, 3)], y("int32"))
    yield case("ZEROS_LIKE", [x(2, 3)])
    yield case("FILL", [[2, 3], x(dtype="int64")])
    yield case("FILL", [fed([2, 0, 3]), x()], y())
    yield case("BROADCAST_ARGS", [fed([2, 1, 4]), fed([3, 1])])
    yield case("RANGE", [fed(9), fed(-2), fed(-3)])
    yield case("RANGE", [np.float32(0.5), fed(3.1, "float32"), np.float32(0.5)])
    yield case("RANGE", [2, 11, 4], y("int32"))


CASES = [
    *reshapes(),
    *(found for kind in ("float32", "qint8", "int32") for found in rearrangements(kind)),
    *slices(),
    *from_shapes(),
]
