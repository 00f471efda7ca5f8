"""Suppression against LiteRT's own kernels, ties included."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import ulna
from tests.support.backends import BACKENDS, run
from tests.support.tflite_files import Tensor, one_operator, run_litert
from ulna.ops.detection import NonMaxSuppression

COUNT, CLASSES = 60, 5


def inputs(builder, arrays):
    return [builder.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(arrays)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("threshold", [0.0, 0.9375])
@pytest.mark.parametrize(("regular", "width"), [(False, 1), (False, 2), (False, 7), (True, 1)])
def test_detection_post_process(regular, width, threshold, backend):
    random = np.random.default_rng([regular, width])
    # Coarse grids make equal scores and overlaps. Among a box's own classes, LiteRT leaves the
    # order of equal scores to the C++ library, so there they differ.
    steps = 16 if width == 1 else 2**20
    arrays = [
        random.integers(-3, 3, (1, COUNT, 4)).astype(np.float32),
        (random.integers(0, steps, (1, COUNT, CLASSES + regular)) / steps).astype(np.float32),
        (random.integers(1, 5, (COUNT, 4)) / 4).astype(np.float32),
    ]
    options = {"max_detections": 20, "detections_per_class": 3}
    theirs = {"max_classes_per_detection": width, "use_regular_nms": regular, **options}
    theirs |= {"nms_score_threshold": threshold, "nms_iou_threshold": 0.5, "num_classes": CLASSES}
    theirs |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    ends = [Tensor(x.shape) for x in arrays], [Tensor() for _ in range(4)]
    file = one_operator("TFLite_Detection_PostProcess", *ends, flexbuffers.Dumps(theirs))
    *wanted, (number,) = run_litert(file, arrays)

    b = ulna.Builder()
    options |= {"classes_per_detection": width, "regular": regular, "score_threshold": threshold}
    results = b.detection_post_process(
        *inputs(b, arrays), classes=CLASSES, scales=(10, 9, 5, 4), **options
    )
    *actual, (found,) = run(b.build(*results), arrays, backend)
    assert found == number > 0
    places = np.arange(20 * width)
    used = (places // width < number) & (places % width < CLASSES)
    for ours, theirs in zip(actual, wanted, strict=True):
        np.testing.assert_array_equal(ours[:, used], theirs[:, used])
        assert not ours[:, ~used].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sigma", [0.0, 0.4])
def test_each_image_and_class_is_suppressed_by_itself(sigma, backend):
    random = np.random.default_rng(0)
    boxes, scores = (
        random.random((2, COUNT, 4), np.float32),
        random.random((2, 3, COUNT), np.float32),
    )
    scores[1, 2] = 0
    settings = list(np.float32([0.4, 0.3, sigma]))
    b = ulna.Builder()
    op = NonMaxSuppression(30, drops_overlap_at_threshold=True)
    results = b.apply(op, *inputs(b, [boxes, scores]), *map(b.constant, settings))
    actual = run(b.build(*results), [boxes, scores], backend)
    outputs = [Tensor(dtype=dtype) for dtype in ("int32", "float32", "int32")]
    operands = [Tensor(boxes.shape[1:]), Tensor([COUNT]), 30, *settings]
    file = one_operator("NON_MAX_SUPPRESSION_V5", operands, outputs)
    for image, kind in np.ndindex(2, 3):
        wanted = run_litert(file, [boxes[image], scores[image, kind]])
        for ours, theirs in zip(actual, wanted, strict=True):
            np.testing.assert_allclose(ours[image, kind], theirs, rtol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("overlap", "least"), [(0.5, -np.inf), (0.01, -0.5), (0, 1.5), (0.3, 9)])
def test_few_boxes_of_many_are_the_first_that_a_longer_list_would_have(overlap, least, backend):
    random = np.random.default_rng(1)
    boxes = random.integers(0, 6, (2, 150, 4)).astype(np.float32)
    choices = np.float32([-np.inf, -2, -1, -0.0, 0.0, np.nan, 1e-40, 1, 2])
    scores = random.choice(choices, (2, 3, 150))
    scores[0], scores[1, 0, 140] = -np.abs(scores[0]), np.inf
    scores[0, 0, 7:20] = 0
    lists = []
    for count in (12, 150):
        b = ulna.Builder()
        settings = map(b.constant, np.float32([overlap, least]))
        results = b.apply(NonMaxSuppression(count), *inputs(b, [boxes, scores]), *settings)
        lists.append(run(b.build(*results), [boxes, scores], backend))
    few, many = lists
    np.testing.assert_array_equal(few[0], many[0][..., :12])
    np.testing.assert_array_equal(few[1], many[1][..., :12])
    np.testing.assert_array_equal(few[2], np.minimum(many[2], 12))
