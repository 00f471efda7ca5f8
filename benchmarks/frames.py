"""A camera frame to YOLOX's outputs: the `preprocess` option beside OpenCV and `model.run`.

    build/clients/bin/python -m benchmarks.frames yolox_nano.onnx photo.png

OpenCV's time is that of the fastest of three ways to write its part. A ratio above 1 favours Ulna.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cv2
import numpy as np

import ulna
from ulna.ir.types import Array
from ulna.tools.performance.timing import time_interleaved

FILL, STRIDES, MIN_SCORE, MAX_OVERLAP = 114, (8, 16, 32), 0.3, 0.45


def opencv_ways(frame: Array, side: int) -> Iterator[Callable[[], Array]]:
    """Functions that each give YOLOX's input: BGR, letterboxed into the top left corner."""
    canvas = np.full((side, side, 3), FILL, np.uint8)
    blob = np.full((1, 3, side, side), FILL, np.float32)

    def resized() -> Array:
        bgr = frame if frame.ndim == 3 else cv2.cvtColor(frame, cv2.COLOR_YUV2BGR_NV12)
        ratio = side / max(bgr.shape[:2])
        return cv2.resize(bgr, (round(bgr.shape[1] * ratio), round(bgr.shape[0] * ratio)))

    def padded() -> Array:
        small = resized()
        canvas[: small.shape[0], : small.shape[1]] = small
        return canvas

    def into_blob() -> Array:
        for plane, small in zip(blob[0], cv2.split(resized()), strict=True):
            plane[: small.shape[0], : small.shape[1]] = small
        return blob

    yield lambda: np.ascontiguousarray(padded().transpose(2, 0, 1)[None], np.float32)
    yield lambda: cv2.dnn.blobFromImage(padded())
    yield into_blob


def detections(outputs: dict[str, Array], side: int) -> tuple[Array, Array]:
    """The classes and boxes that YOLOX finds, in its input's pixels, from left to right."""
    ((rows,),) = outputs.values()
    cells = np.array(
        [(x, y, step) for step in STRIDES for y, x in np.ndindex(side // step, side // step)]
    )
    centres, sizes = (
        (rows[:, :2] + cells[:, :2]) * cells[:, 2:],
        np.exp(rows[:, 2:4]) * cells[:, 2:],
    )
    scores = rows[:, 4] * rows[:, 5:].max(axis=1)
    corners = centres - sizes / 2
    found = cv2.dnn.NMSBoxes(np.hstack([corners, sizes]), scores, MIN_SCORE, MAX_OVERLAP)
    kept = sorted(found, key=lambda n: centres[n, 0])
    return rows[kept, 5:].argmax(axis=1), np.hstack([corners, corners + sizes])[kept]


def as_nv12(bgr: Array) -> Array:
    height, width = bgr.shape[:2]
    planar = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420)
    return np.vstack([planar[:height], planar[height:].reshape(2, -1).T.reshape(-1, width)])


def compare(path: str, frame: Array, threads: int, seconds: float) -> None:
    format = "bgr" if frame.ndim == 3 else "nv12"
    options: dict[str, Any] = {"threads": threads, "specialize": False}
    preprocess = ulna.Preprocess(format=format, order="bgr", fit="letterbox", align="corner", std=1)
    plain = ulna.load(path, **options)
    generic = ulna.load(path, preprocess=preprocess, **options)
    prepared = ulna.load(path, preprocess=preprocess, **options)
    prepared.prepare({prepared.inputs[0].name: frame.shape})
    ways = list(opencv_ways(frame, side := int(plain.inputs[0].shape[-1])))
    image = ways[0]()
    calls = [partial(plain.run, image), partial(generic.run, frame), partial(prepared.run, frame)]
    calls += [partial(lambda way: plain.run(way()), way) for way in ways]
    timings = time_interleaved({str(n): call for n, call in enumerate(calls)}, seconds)
    alone, any_size, this_size, *theirs = (1000 * each.median for each in timings.values())
    print(
        f"{format}: the model alone {alone:.2f} ms, after OpenCV {min(theirs):.2f}; preprocess "
        f"{any_size:.2f} ({min(theirs) / any_size:.2f}x), "
        f"prepared for this size {this_size:.2f} ({min(theirs) / this_size:.2f}x)"
    )
    (classes, boxes), (our_classes, ours) = (detections(call(), side) for call in calls[:2])
    if not np.array_equal(classes, our_classes) or not len(classes):
        raise SystemExit(f"the classes found are {our_classes}, but after OpenCV {classes}")
    mapping = generic.frame_mapping(frame)
    gap = np.abs(mapping.boxes(boxes) - mapping.boxes(ours)).max()
    print(f"  the same {len(classes)} boxes, to within {gap:.1f} pixels of the frame")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("photo")
    parser.add_argument("--size", type=int, nargs=2, default=(1920, 1080), metavar=("W", "H"))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each contender")
    arguments = parser.parse_args()
    cv2.setNumThreads(arguments.threads)
    frame = cv2.resize(cv2.imread(arguments.photo), arguments.size, interpolation=cv2.INTER_CUBIC)
    for each in (frame, as_nv12(frame)):
        compare(arguments.model, each, arguments.threads, arguments.seconds)


if __name__ == "__main__":
    main()
