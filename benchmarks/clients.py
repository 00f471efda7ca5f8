"""Programs that use third-party libraries built on LiteRT or ONNX Runtime, with or without Ulna.

    python -m benchmarks.clients rapidocr SAMPLES
    ulna exec -- python -m benchmarks.clients rapidocr SAMPLES

Each prints its result and its times as JSON. `.ci/clients-python` makes an environment for them.
"""

from __future__ import annotations

import json
import sys
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

LINES = ("Ulna reads the same text", "Invoice 20481, total 73.95", "The quick brown fox")


def rapidocr(samples: Path) -> Callable[[], Any]:
    """OCR: three ONNX models with dynamic shapes detect, orient and recognize lines of text."""
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    page, reader = Image.new("RGB", (640, 480), "white"), RapidOCR()
    for row, line in enumerate(LINES):
        ImageDraw.Draw(page).text((30, 60 + 120 * row), line, "black", ImageFont.load_default(40))
    return lambda: [[text, float(score)] for _, text, score in reader(np.array(page))[0]]


def magika(samples: Path) -> Callable[[], Any]:
    """File type detection, with one ONNX model."""
    from magika import Magika

    detector, files = Magika(), [Path(json.__file__), *sorted(samples.iterdir())]
    return lambda: [[str(x.output.label), x.score] for x in detector.identify_paths(files)]


def openwakeword(samples: Path) -> Callable[[], Any]:
    """Wake-word detection in steps of 80 ms: three TFLite models, two with resized inputs."""
    try:
        import tflite_runtime.interpreter  # noqa: F401
    except ImportError:
        # LiteRT's former package, which this library asks for, does not work with NumPy 2.
        import ai_edge_litert.interpreter

        sys.modules["tflite_runtime"] = ai_edge_litert
        sys.modules["tflite_runtime.interpreter"] = ai_edge_litert.interpreter
    from openwakeword import Model

    np.random.seed(0)
    listener, clips = Model(["alexa"], inference_framework="tflite"), []
    for path in sorted(samples.glob("*.wav")):
        with wave.open(str(path)) as file:
            clips.append(np.frombuffer(file.readframes(file.getnframes()), np.int16))

    def listen() -> Any:
        steps = listener.predict_clip(np.concatenate(clips))
        heard = listener.preprocessor.get_features(4).ravel().tolist()
        return [
            *(["alexa", float(step["alexa"])] for step in steps),
            *(["feature", x] for x in heard),
        ]

    return listen


CLIENTS = {client.__name__: client for client in (rapidocr, magika, openwakeword)}


def main(name: str, samples: str, repeats: str = "1") -> None:
    """Print the first result, and as `later` the shortest time that a further result took."""
    times = [time.perf_counter()]
    work, results = CLIENTS[name](Path(samples)), []
    for _ in range(int(repeats)):
        results.append(work())
        times.append(time.perf_counter())
    _, *later = np.diff(times).tolist()
    on_ulna = any(front in sys.modules for front in ("ulna.onnxruntime", "ulna.litert"))
    found = {"result": results[0], "later": min(later, default=None)}
    print(json.dumps(found | {"on_ulna": on_ulna}))


if __name__ == "__main__":
    main(*sys.argv[1:])
