"""The demo's data: one shape of any colour, size, place and angle, on a noisy ground."""

import numpy as np
from PIL import Image, ImageDraw

SIZE = 32


def outline(radii: list[float], corners: int) -> np.ndarray:
    """Points round the origin, as complex numbers, at distances that repeat `radii`."""
    return np.resize(radii, corners) * np.exp(2j * np.pi * np.arange(corners) / corners)


ARM = np.array([1 - 0.28j, 1 + 0.28j, 0.28 + 0.28j])
OUTLINES = {
    "circle": outline([0.85], 48),
    "cross": np.concatenate([ARM * 1j**turn for turn in range(4)]),
    "square": outline([1], 4),
    "star": outline([1, 0.42], 10),
    "triangle": outline([1], 3),
}
LABELS = list(OUTLINES)


def draw(label: str, random: np.random.Generator, size: int = 4 * SIZE) -> Image.Image:
    light, dark = random.integers(140, 256, 3), random.integers(0, 116, 3)
    ground, ink = (tuple(colour.tolist()) for colour in random.permutation([light, dark]))
    radius = random.uniform(0.3, 0.46) * size
    centre = complex(*random.uniform(radius, size - radius, 2))
    points = centre + radius * np.exp(2j * np.pi * random.random()) * OUTLINES[label]
    image = Image.new("RGB", (size, size), ground)
    ImageDraw.Draw(image).polygon([(point.real, point.imag) for point in points], ink)
    return image


def examples(count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """uint8 images of `[count, SIZE, SIZE, 3]`, and the index of each one's label."""
    classes = random.integers(len(LABELS), size=count)
    drawings = (draw(LABELS[n], random) for n in classes)
    images = np.stack([x.resize((SIZE, SIZE), Image.Resampling.BILINEAR) for x in drawings])
    grain = random.standard_normal(images.shape, np.float32) * random.uniform(
        0, 8, (count, 1, 1, 1)
    )
    return (images + grain).clip(0, 255).astype(np.uint8), classes
