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
