"""What the node cases leave out: old opsets, symbolic sizes and rare forms, beside ONNX Runtime."""

import itertools

import numpy as np
import onnxruntime
import pytest

import ulna
from tests.support.onnx_operator import Operator, integers, normal, stored

IMAGE = normal(2, 4, 7, 9)
CHANNELS = [stored(normal(4)) for _ in range(3)]
VARIANCE = stored(normal(4) ** 2)
BOXES = np.float32([[0, 0, 8, 6], [1.5, 2.2, 3.1, 9], [-3, -2, 4, 4], [5, 5, 5, 5], [6, 4, 2, 1]])


def floats(*values):
    return stored(values, np.float32)


def elementwise():
    yield Operator("Clip", 7, IMAGE, min=-0.5, max=0.25)
    yield Operator("Clip", 11, IMAGE, None, stored(0.5, np.float32))
    yield Operator("Clip", 12, np.int64([2**60, 2**60 + 3]), stored(2**60 + 1))
    yield Operator("Clip", 13, IMAGE, normal(), stored(0.5, np.float32))
    yield Operator("PRelu", 7, IMAGE, stored(normal(4, 1, 1)))
    yield Operator("Pow", 12, IMAGE, stored(3))
    yield Operator("Pow", 12, integers(1, 9, 5), floats(1.5))
    yield Operator("Mean", 8, IMAGE, normal(9), normal(7, 1))
    yield Operator("Div", 7, integers(-20, 20, 30), stored(-3))
    yield Operator("Mod", 10, integers(-20, 20, 30), stored(-3))
    yield Operator("Shrink", 9, integers(-9, 9, 30, dtype=np.int8), bias=1.5, lambd=2.0)
    yield Operator("Mish", 18, IMAGE * 30)
    yield Operator("Cast", 9, integers(-500, 500, 30), to=2)


def reductions():
    kinds = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    for kind in kinds:
        yield Operator(f"Reduce{kind}", 11, IMAGE, axes=[-1, 1], keepdims=0)
    yield Operator("ReduceMax", 13, IMAGE, axes=[2])
    yield Operator("ReduceMean", 13, integers(-99, 99, 5, 7, dtype=np.int32), axes=[1])
    yield Operator("ReduceSum", 13, IMAGE, noop_with_empty_axes=1)
    yield Operator("ArgMax", 7, integers(0, 3, 5, 7, dtype=np.int32), axis=1)
    yield Operator("TopK", 9, IMAGE, outputs=2, k=3, axis=2)
    yield Operator("TopK", 11, IMAGE, np.int64([4]), outputs=2, largest=0)
    yield Operator("CumSum", 11, IMAGE, stored(-2), exclusive=1, reverse=1)


def normalizations():
    for name, opset in itertools.product(("Softmax", "LogSoftmax", "Hardmax"), (7, 11, 13)):
        yield Operator(name, opset, IMAGE)
        yield Operator(name, opset, IMAGE, axis=2)
    yield Operator("BatchNormalization", 9, IMAGE, *CHANNELS, VARIANCE, epsilon=0.1)
    yield Operator("BatchNormalization", 15, normal(3, 4), *CHANNELS, VARIANCE)
    each = [stored(normal(4, 7, 9) ** 2) for _ in range(4)]
    yield Operator("BatchNormalization", 7, IMAGE, *each, spatial=0)
    yield Operator("InstanceNormalization", 7, normal(2, 4, 9), *CHANNELS[:2])
    yield Operator("GroupNormalization", 21, IMAGE, *CHANNELS[:2], num_groups=2)
    yield Operator("LayerNormalization", 17, IMAGE, normal(7, 9), outputs=3, axis=2)
    yield Operator("SimplifiedLayerNormalization", 17, IMAGE, stored(normal(9)))
    yield Operator("MeanVarianceNormalization", 9, IMAGE, axes=[2, 3])
    yield Operator("LpNormalization", 7, IMAGE, axis=1, p=1)
    yield Operator("LRN", 7, IMAGE, size=3, alpha=0.5, beta=0.6)


def pooling():
    lopsided = {"kernel_shape": [3, 3], "pads": [0, 1, 2, 0]}
    for opset, counts in itertools.product((7, 11, 19), (0, 1)):
        yield Operator("AveragePool", opset, IMAGE, count_include_pad=counts, **lopsided)
    overhanging = {"strides": [2, 3], "ceil_mode": 1, **lopsided}
    yield Operator("AveragePool", 19, normal(1, 2, 8, 9), count_include_pad=1, **overhanging)
    yield Operator("AveragePool", 11, IMAGE, kernel_shape=[2, 4], auto_pad="SAME_LOWER")
    yield Operator("MaxPool", 12, integers(-99, 0, 1, 2, 8, 9, dtype=np.int8), **overhanging)
    yield Operator("LpPool", 11, IMAGE, p=3, **lopsided)
    yield Operator("GlobalLpPool", 7, IMAGE)
    yield Operator("GlobalMaxPool", 7, normal(2, 3, 5))
    ties = integers(0, 3, 2, 3, 4, 5, 6, dtype=np.float32)
    for order in (0, 1):
        yield Operator("MaxPool", 8, IMAGE, outputs=2, storage_order=order, **lopsided)
        yield Operator("MaxPool", 12, ties, outputs=2, storage_order=order, kernel_shape=[2, 2, 3])
    places = np.arange(0, 96, 4).reshape(2, 2, 2, 3)
    yield Operator("MaxUnpool", 9, normal(2, 2, 2, 3), places, kernel_shape=[2, 2], strides=[2, 2])


def resizes():
    scales, sizes = floats(1, 1, 0.7, 2.4), stored([2, 4, 16, 6])
    for mode in ("nearest", "linear"):
        yield Operator("Upsample", 7, IMAGE, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
        yield Operator("Upsample", 9, IMAGE, floats(1, 1, 3, 2), mode=mode)
        yield Operator("Resize", 10, normal(1, 2, 10, 9), scales, mode=mode)
        yield Operator("Resize", 11, IMAGE, floats(), floats(), sizes, mode=mode)
        yield Operator("Resize", 13, IMAGE, None, floats(1, 2, 3, 1), mode=mode)
    conventions = ("asymmetric", "align_corners", "pytorch_half_pixel", "tf_half_pixel_for_nn")
    for convention, mode in itertools.product(conventions, ("nearest", "linear", "cubic")):
        how = {"mode": mode, "coordinate_transformation_mode": convention}
        yield Operator("Resize", 11, IMAGE, floats(), floats(), sizes, **how)
    yield Operator("Resize", 18, IMAGE, None, None, stored([2, 4, 3, 4]), mode="cubic", antialias=1)
    yield Operator("CenterCropPad", 18, IMAGE, stored([10, 4]), axes=[2, 3])


def sampling():
    grid = normal(2, 5, 6, 2)
    modes = itertools.product(("bilinear", "nearest"), ("zeros", "border", "reflection"), (0, 1))
    for mode, outside, aligns in (*modes, ("bicubic", "zeros", 0), ("bicubic", "reflection", 1)):
        how = {"mode": mode, "padding_mode": outside, "align_corners": aligns}
        yield Operator("GridSample", 16, IMAGE, grid, **how)
    yield Operator("AffineGrid", 20, normal(2, 2, 3), stored([2, 1, 5, 6]))
    for opset, ratio, mode in itertools.product((10, 16), (0, 2), ("avg", "max")):
        how = {"output_height": 2, "output_width": 3, "sampling_ratio": ratio, "mode": mode}
        yield Operator("RoiAlign", opset, IMAGE, BOXES, np.int64([0, 1, 1, 0, 1]), **how)
    rois = np.hstack([np.float32([[0], [1], [1], [0], [1]]), BOXES * 2])
    yield Operator("MaxRoiPool", 7, IMAGE, rois, pooled_shape=[2, 3], spatial_scale=0.5)
    yield Operator(
        "DeformConv",
        19,
        *(normal(2, 12, 7, 9), stored(normal(6, 4, 2, 3)), normal(2, 24, 4, 6)),
        *(stored(normal(6)), normal(2, 12, 4, 6)),
        group=3,
        offset_group=2,
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 0, 0, 1],
    )
    how = {"strides": [2, 1], "pads": [1, 0, 0, 1]}
    yield Operator("Col2Im", 18, normal(2, 12, 15), stored([5, 6]), stored([2, 3]), **how)


def matrices():
    for equation, *shapes in (
        ("bhqd,bhkd->bqhk", (2, 3, 4, 5), (2, 3, 6, 5)),
        ("...ij,...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
        ("ab,cd,bc->da", (2, 3), (4, 5), (3, 4)),
        ("iji,k->jk", (3, 4, 3), (5,)),
        ("ca,ab", (2, 3), (3, 4)),
    ):
        yield Operator("Einsum", 12, *(normal(*shape) for shape in shapes), equation=equation)
    yield Operator("Det", 11, normal(2, 3, 6, 6))
    yield Operator("Det", 11, np.float32([[0, 1, 2], [0, 3, 4], [0, 5, 6]]))
    yield Operator("Trilu", 14, IMAGE, np.array(-2), upper=0)
    yield Operator("OneHot", 11, integers(-7, 7, 3, 4), stored(5), floats(-1, 2), axis=1)
    yield Operator("Attention", 23, normal(2, 4, 3, 8), *[normal(2, 2, 5, 8)] * 2, is_causal=1)


def sequences():
    yield Operator("DFT", 17, normal(2, 6, 5, 2), stored(8), inverse=1)
    yield Operator("DFT", 20, normal(3, 256, 1), onesided=1)
    yield Operator("STFT", 17, normal(2, 90, 1), stored(7), normal(20))
    yield Operator(
        "MelWeightMatrix", 17, *map(stored, (20, 256, 16000)), *np.float32([60, 7600])[:, None]
    )
    grams = {
        "pool_int64s": [0, 2, 1, 2, 2, 0],
        "ngram_counts": [0, 2],
        "ngram_indexes": [3, 0, 1, 2],
    }
    grams |= {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 2}
    for mode in ("IDF", "TFIDF"):
        tokens = integers(0, 4, 3, 7)
        yield Operator(
            "TfIdfVectorizer", 9, tokens, mode=mode, weights=[0.5, 2.0, 3.0, 4.0], **grams
        )
    limits = stored([4]), floats(0.2), floats(-0.5)
    boxes = normal(2, 30, 4) ** 2
    yield Operator("NonMaxSuppression", 10, boxes, normal(2, 3, 30), *limits, center_point_box=1)


FAMILIES = (
    elementwise,
    reductions,
    normalizations,
    pooling,
    resizes,
    sampling,
    matrices,
    sequences,
)


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("operator", [one for family in FAMILIES for one in family()], ids=str)
def test_agrees_with_onnx_runtime(operator, symbolic):
    operator.check(symbolic)


@pytest.mark.parametrize(
    ("operator", "complaint"),
    [
        (Operator("Einsum", 12, IMAGE, equation="ab->c"), "does not fit 4 axes"),
        (Operator("Resize", 13, IMAGE, None, floats(1, 1, np.nan, 2)), "out of range"),
        (Operator("Resize", 13, IMAGE, None, floats(2, 2)), "4 scales"),
        (Operator("GroupNormalization", 21, IMAGE, *CHANNELS[:2], num_groups=3), "3 groups"),
        (Operator("ImageDecoder", 20, np.zeros(9, np.uint8)), "expected an image"),
        (Operator("Softmax", 13, IMAGE, axis=4), "axis 4"),
        (Operator("RoiAlign", 16, IMAGE, BOXES, np.int64([0, 1, 2, 0, 1])), "out of range"),
    ],
    ids=str,
)
def test_a_broken_rule_is_named(operator, complaint):
    with pytest.raises(ulna.UlnaError, match=complaint):
        operator.run()


@pytest.mark.parametrize("scale", [0.7, 1 / 3, 1.1, 3])
def test_one_resize_follows_onnx_runtime_through_many_sizes(scale):
    """Sizes that are floored, and positions on a tie, fall on the same side."""
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    operator = Operator("Resize", 13, normal(1, 1, 9, 1), None, floats(1, 1, scale, 1), **how)
    model, session = operator.load(True), onnxruntime.InferenceSession(operator.model(True))
    # Below ten, 1.1 keeps the size, and ONNX Runtime then copies where the standard resamples.
    for size in range(10, 200):
        feed = {"x0": np.arange(size, dtype=np.float32).reshape(1, 1, size, 1)}
        np.testing.assert_array_equal(model.run(feed)["y0"], session.run(None, feed)[0])
