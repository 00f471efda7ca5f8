"""Fourier transforms, detection and random numbers."""

import numpy as np
from flatbuffers.flexbuffers import Dumps

from tests.support.tflite_checks import Given, case, fed, numbers, x, y
from tests.support.tflite_files import Tensor, options


def spectra():
    for shape, lengths in [((3, 1, 200), [1, 256]), ((2, 5, 9), [8, 8])]:
        yield case("RFFT2D", [x(*shape), lengths], y("complex64"))
    for name in ("REAL", "IMAG", "COMPLEX_ABS"):
        yield case(name, [x(2, 5, dtype="complex64")], y())
    for squared in (False, True):
        table = Dumps({"window_size": 48, "stride": 20, "magnitude_squared": squared})
        yield case("AudioSpectrogram", [x(150, 2)], y(), table)
    limits = {"lower_frequency_limit": 20, "upper_frequency_limit": 4000}
    table = Dumps({**limits, "filterbank_channel_count": 20, "dct_coefficient_count": 9})
    for rate in (16000, fed([22050])):
        yield case("Mfcc", [x(1, 3, 257, low=0, high=9), rate], y(rank=3), table)


def detections():
    corners = numbers((40, 2), low=0, high=1)
    boxes = fed(np.hstack([corners, corners + 0.4]), "float32")
    inputs = [boxes, x(40, low=0, high=1), 30, np.float32(0.3), np.float32(0.2)]
    yield case("NON_MAX_SUPPRESSION_V4", inputs, [y("int32"), y("int32")])
    for sigma in np.float32([0, 0.4]):
        yield case("NON_MAX_SUPPRESSION_V5", [*inputs, sigma], [y("int32"), y(), y("int32")])
    anchors = Tensor(data=np.hstack([corners, np.full_like(corners, 0.3)]))
    settings = {"max_detections": 5, "max_classes_per_detection": 1, "num_classes": 3}
    settings |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.4, "detections_per_class": 3}
    settings |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    for regular in (False, True):
        inputs = [x(1, 40, 4), Given((1, 40, 4), low=0, high=1), anchors]
        table = Dumps({**settings, "use_regular_nms": regular})
        yield case("TFLite_Detection_PostProcess", inputs, [y() for _ in range(4)], table)


def draws():
    for name in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"):
        yield case(name, [fed([3, 7])], y(), options("Random", seed=5, seed2=-8), runs=3)


def quantizer_operators():
    for size in (8, 256):
        table = Dumps({"hadamard_size": size, "random_binary_vector": [1] * size})
        yield case(
            "aeq.hadamard_rotation", [x(2, 3, 512)], Tensor((2, 3, 512)), table, reference=False
        )
    table = Dumps({"tolerance": 5.0, "log_if_failed": False})
    yield case("NumericVerify", [x(2, 5, dtype="qint8"), x(2, 5)], y(), table)


CASES = [*spectra(), *quantizer_operators(), *detections(), *draws()]
