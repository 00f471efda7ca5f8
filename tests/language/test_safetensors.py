"""Ulna reads safetensors in place. The library that defines the format writes these files."""

import json

import numpy as np
import pytest
from safetensors.numpy import save

import ulna
from ulna.language.from_transformers import _read_shard

ARRAYS = {"b": np.arange(6, dtype=np.float16).reshape(2, 3), "a": np.ones(5, np.float32)}
ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


def shard(header, data=bytes(8)):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_tensors_are_views_of_the_file():
    content = save(ARRAYS, metadata={"format": "pt"})
    tensors = dict(_read_shard(content))
    assert tensors.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(tensors[name].data.view(array.dtype), array)
        assert np.shares_memory(tensors[name].data, np.frombuffer(content, np.uint8))


@pytest.mark.parametrize("name", ["a", "ab", "abc", "abcd"])
def test_tensors_are_aligned_wherever_the_header_ends(name):
    ((_, tensor),) = _read_shard(shard({name: ENTRY}, np.float32([1, 2]).tobytes()))
    numbers = tensor.data.view(np.float32)
    assert (numbers.flags.aligned, numbers.tolist()) == (True, [1, 2])


DAMAGED = {
    "cut data": save(ARRAYS)[:-1],
    "cut header": save(ARRAYS)[:20],
    "further bytes": save(ARRAYS) + b"\0",
    "overlap": shard({"a": ENTRY, "b": ENTRY}),
    "no entry": shard({"a": 3}),
    "no offsets": shard({"a": {"dtype": "F32", "shape": [2]}}),
    "other size": shard({"a": ENTRY | {"shape": [3]}}),
    "negative size": shard({"a": ENTRY | {"shape": [-1, -2]}}),
    "fraction": shard({"a": ENTRY | {"shape": [2.0]}}),
}


@pytest.mark.parametrize("content", DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_file_is_refused(content):
    with pytest.raises(ulna.ModelError, match=r"damaged|negative"):
        dict(_read_shard(content))
