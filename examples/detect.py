"""Find the objects in a photo, and draw their boxes.

    python examples/detect.py ssd_mobilenet.tflite photo.jpg --labels coco_labels.txt -o boxes.png

The model is any TFLite detector that ends in the standard post-processing, such as SSD MobileNet
or EfficientDet-Lite. Labels that are stored in the model need not be given.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import ulna
from ulna.tools.images import photo_as_frame, read_photo
from ulna.tools.labels import read_labels

COLOURS = ("#e6194b", "#2f8f3e", "#4363d8", "#d96a10", "#911eb4", "#008080")


class Detection(NamedTuple):
    """`box` is left, top, right and bottom, in the photo's pixels."""

    number: int
    score: float
    box: list[float]


def load_detector(path: str) -> ulna.Model:
    """A model that takes RGB frames of any size."""
    # Float detectors of this family take pixels from -1 to 1, and the others take them as they are.
    is_float = any(x.dtype == np.float32 for x in ulna.read(path).inputs.values())
    level = 127.5 if is_float else None
    return ulna.load(path, preprocess=ulna.Preprocess(fit="stretch", mean=level, std=level))


def detect(model: ulna.Model, frame: np.ndarray, threshold: float) -> list[Detection]:
    outputs = list(model.run(frame).values())
    # TensorFlow 1 and 2 write the four outputs in different orders.
    match [output.ndim for output in outputs]:
        case [3, 2, 2, 1]:
            boxes, classes, scores, count = outputs
        case [2, 3, 1, 2]:
            scores, boxes, count, classes = outputs
        case _:
            raise ulna.InputError("expected a model that gives boxes, classes, scores and a count")
    corners = model.frame_mapping(frame).boxes(boxes[0][:, [1, 0, 3, 2]], normalized=True)
    found = map(Detection, classes[0].astype(int).tolist(), scores[0].tolist(), corners.tolist())
    return [one for one in list(found)[: int(count[0])] if one.score >= threshold]


def draw_box(photo: Image.Image, found: Detection, caption: str) -> None:
    pen, colour = ImageDraw.Draw(photo), COLOURS[found.number % len(COLOURS)]
    unit = max(2, min(photo.size) // 150)
    font = ImageFont.load_default(7 * unit)
    pen.rectangle(found.box, outline=colour, width=unit)
    left, top = found.box[:2]
    right = left + pen.textlength(caption, font) + 4 * unit
    pen.rectangle((left, top, right, top + 10 * unit), colour)
    pen.text((left + 2 * unit, top + unit), caption, "white", font)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("photo", type=Path)
    parser.add_argument("--labels", type=Path)
    parser.add_argument("--threshold", type=float, default=0.5)
    parser.add_argument("--output", "-o", type=Path, default=Path("boxes.png"))
    arguments = parser.parse_args()

    model = load_detector(arguments.model)
    labels = read_labels(arguments.labels) if arguments.labels else model.metadata.get("labels", [])
    frame, _ = photo_as_frame(read_photo(arguments.photo))
    detections = detect(model, frame, arguments.threshold)
    photo = Image.fromarray(frame)
    for found in detections:
        label = labels[found.number] if found.number < len(labels) else f"class {found.number}"
        print(f"{label} {found.score:.0%} at {[round(edge) for edge in found.box]}")
        draw_box(photo, found, f"{label} {found.score:.0%}")
    photo.save(arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    try:
        main()
    except (ulna.UlnaError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
