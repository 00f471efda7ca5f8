"""Train the demo's model on shapes that Pillow draws, in about half a minute.

    python examples/shapes/train.py

It writes the int8 model, its labels and a sample image, and checks the model on new drawings.
"""

import argparse
from pathlib import Path

import numpy as np
from drawing import LABELS, draw, examples
from export import as_tflite
from network import forward, new_layers, train

import ulna


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()
    random = np.random.default_rng(0)

    images, classes = examples(8 * arguments.steps, random)
    layers = new_layers(len(LABELS), random)
    train(layers, images, classes, arguments.steps, random)

    path = arguments.folder / "shapes_int8.tflite"
    path.write_bytes(as_tflite(layers, images[:500]))
    (arguments.folder / "labels.txt").write_text("\n".join(LABELS) + "\n")
    draw("star", random).save(arguments.folder / "sample.png")

    images, classes = examples(arguments.steps // 2, random)
    model = ulna.load(path)
    centred = (images.astype(np.int16) - 128).astype(np.int8)
    in_int8 = np.concatenate([model.run(image[None])["scores"] for image in centred])
    for numbers, scores in (("float32", forward(layers, images)[-1]), ("int8", in_int8)):
        print(f"{numbers}: {np.mean(scores.argmax(1) == classes):.1%} of {len(classes)} are right")


if __name__ == "__main__":
    main()
