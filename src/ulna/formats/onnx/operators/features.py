"""Operators that make a model's features from tokens, or from the bytes of an image file."""

from __future__ import annotations

import io
from collections.abc import Sequence
from functools import partial

import numpy as np

from ulna.errors import InputError, UnsupportedError
from ulna.formats.onnx.node import OnnxNode
from ulna.formats.onnx.registry import operator
from ulna.ir import dims
from ulna.ir.conditions import require
from ulna.ir.nodes import Value, constant
from ulna.ir.types import FLOAT32, INT64, UINT8, Array, TensorType
from ulna.ops.elementwise import cast, equal, minimum
from ulna.ops.host import Host, Python
from ulna.ops.indexing import Scatter, take
from ulna.ops.movement import full, iota
from ulna.ops.reduction import reduce

_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


@operator("TfIdfVectorizer")
def _tf_idf_vectorizer(node: OnnxNode) -> Value:
    if node.has("pool_strings"):
        raise UnsupportedError("strings are not supported inside a subgraph or a function")
    x, pool = cast(node.input(0), INT64), np.array(node.integers("pool_int64s"), INT64)
    require(x.rank in (1, 2), "it needs one row of tokens, or several")
    rows, slots = x[None] if x.rank == 1 else x, np.array(node.integers("ngram_indexes"), INT64)
    lengths = range(node.integer("min_gram_length"), node.integer("max_gram_length") + 1)
    counts, seen = full((rows.shape[0], slots.max() + 1), 0, FLOAT32), 0
    mode, most_skipped = node.choice("mode", ("TF", "IDF", "TFIDF")), node.integer("max_skip_count")
    weights = np.array(node.reals("weights", ()) or [1] * len(slots), FLOAT32)
    for length, part in enumerate(np.split(pool, node.integers("ngram_counts")[1:]), 1):
        grams = part.reshape(-1, length)
        own, seen = slice(seen, seen + len(grams)), seen + len(grams)
        if length in lengths:
            found = _occurrences(rows, grams, most_skipped if length > 1 else 0)
            found = minimum(found, 1) if mode == "IDF" else found
            found = found if mode == "TF" else found * weights[own]
            counts = Scatter(1, "add")(counts, found, constant(slots[own]))
    return counts[0] if x.rank == 1 else counts


def _occurrences(rows: Value, grams: Array, most_skipped: int) -> Value:
    """`[rows, grams]`: how often each n-gram occurs in each row.

    The tokens of an occurrence are evenly spaced, with at most `most_skipped` others between two.
    """
    width = rows.shape[1]
    spacings = iota(dims.minimum(most_skipped + 1, width), INT64, 2) + 1
    places = iota(width, INT64, 1) + iota(grams.shape[1]) * spacings
    tokens = take(rows, minimum(places, width - 1), 1)
    matches = equal(tokens[..., None], grams.T) & (places < width)[..., None]
    return reduce("add", cast(reduce("min", matches, [3]), FLOAT32), [1, 2, 3], keep=False)


@operator("ImageDecoder")
def _image_decoder(node: OnnxNode) -> Value:
    require(node.input(0).dtype == UINT8, "the file's bytes must be uint8")
    layout = node.choice("pixel_format", ("RGB", "BGR", "Grayscale"), "RGB")
    mode = "L" if layout == "Grayscale" else "RGB"
    type = TensorType((dims.fresh_symbol(), dims.fresh_symbol(), len(mode)), UINT8)
    pixels = Python(partial(_decoded, mode), (type,))(node.input(0))
    return pixels[..., ::-1] if layout == "BGR" else pixels


def _decoded(mode: str, host: Host, data: Array) -> Sequence[Array]:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data.tobytes()), formats=_IMAGE_FORMATS) as image:
            return [np.atleast_3d(np.array(image.convert(mode)))]
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"expected an image in one of {_IMAGE_FORMATS}: {error}") from None
