"""A sample of the catalog, on `cpu` with two threads, from one system to another.

`record FILE` saves the inputs and outputs, and `check FILE` runs those inputs again. Models that
compute in integers must give the same bits.
"""

import sys

import numpy as np

import ulna
from benchmarks.catalog import fill_inputs, is_float_model
from tests.support.resources import SHARED, catalog
from ulna.tools.comparison.agreement import distance

SAMPLE = (
    "coral_mobilenet_v2_1.0_224_int8.tflite",
    "ssd_mobilenet_v1_coco_uint8.tflite",
    "arm_kws_ds_cnn_s_int16.tflite",
    "tflm_mnist_lstm_int8.tflite",
    "shufflenet_v2_qoperator.onnx",
    "mlperf_resnet8_fp32.tflite",
    "yolox_nano.onnx",
    "silero_vad.onnx",
)
FLOAT_TOLERANCE = 1e-5


def load(file):
    return ulna.load(SHARED / "models" / file, backends=["cpu"], threads=2, specialize=False)


def record(path):
    arrays = {}
    for file in SAMPLE:
        inputs = fill_inputs(catalog()[file]["inputs"], SHARED / "samples")
        arrays |= {f"{file} input {n}": array for n, array in enumerate(inputs)}
        outputs = load(file).run(*inputs).values()
        arrays |= {f"{file} output {n}": array for n, array in enumerate(outputs)}
    np.savez(path, **arrays)


def check(path):
    saved = np.load(path)
    for file in SAMPLE:
        inputs, expected = (
            [saved[name] for name in saved if name.startswith(f"{file} {kind}")]
            for kind in ("input", "output")
        )
        pairs = list(zip(load(file).run(*inputs).values(), expected, strict=True))
        is_same = all(a.tobytes() == b.tobytes() for a, b in pairs)
        error = max(distance(a, b, 0) for a, b in pairs)
        print(f"{file}: {'the same bits' if is_same else f'error {error:.1e}'}", flush=True)
        is_float = is_float_model(catalog()[file]["numbers"])
        assert is_same or (is_float and error <= FLOAT_TOLERANCE)


if __name__ == "__main__":
    {"record": record, "check": check}[sys.argv[1]](sys.argv[2])
