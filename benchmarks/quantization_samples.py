"""Samples for the quantization benchmark: crops of photos, and passages of text."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.classifiers import DEVIATION, MEAN
from ulna.ir.types import Array
from ulna.tools.images import read_photo

Sample = list[Array]
TOKENS = 32


def crops(folder: Path, count: int, side: int) -> list[Image.Image]:
    """Seeded square crops of the folder's photos in turn. Half of them are mirrored."""
    random = np.random.default_rng(0)
    photos = [read_photo(path).convert("RGB") for path in sorted(folder.iterdir())]
    found = []
    for photo in itertools.islice(itertools.cycle(photos), count):
        size = int(min(photo.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(length - size + 1)) for length in photo.size)
        box = (left, top, left + size, top + size)
        crop = photo.resize((side, side), Image.Resampling.BILINEAR, box)
        found.append(ImageOps.mirror(crop) if random.random() < 0.5 else crop)
    return found


def imagenet_samples(folder: Path, count: int) -> list[Sample]:
    return [_planes((np.float32(x) / 255 - MEAN) / DEVIATION) for x in crops(folder, count, 224)]


def yolox_samples(folder: Path, count: int) -> list[Sample]:
    """YOLOX takes blue, green and red, from 0 to 255."""
    return [_planes(np.float32(crop)[..., ::-1]) for crop in crops(folder, count, 416)]


def _planes(pixels: Array) -> Sample:
    return [np.ascontiguousarray(np.moveaxis(pixels, -1, 0)[None])]


def text_samples(texts: Sequence[str], count: int) -> list[Sample]:
    """MiniLM's inputs for `count` paragraphs, spread evenly over `texts` and cut to one length."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")
    ).compile()
    paragraphs = [part for text in texts for part in text.split("\n\n") if len(part.split()) > 40]
    chosen = paragraphs[:: len(paragraphs) // count][:count]
    rows = [[n for n in tokenizer.encode(part).ids if n] for part in chosen]
    ids = [np.array([[*row[: TOKENS - 1], row[-1]]], np.int64) for row in rows]
    return [[row, np.ones_like(row), np.zeros_like(row)] for row in ids]
