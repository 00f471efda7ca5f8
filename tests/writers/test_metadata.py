"""Labels and input normalization survive writing and quantizing a TFLite file."""

from dataclasses import replace

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import ulna


def test_labels_and_normalization_are_kept(tmp_path):
    b = ulna.Builder()
    weights = b.constant(np.random.default_rng(0).standard_normal((64, 3), np.float32))
    graph = b.build(scores=b.input("x", [1, 64]) @ weights)
    kept = {"labels": ["chat", "1 euro", "猫"], "normalization": {"x": ((127.5,), (64.0,))}}
    ulna.write(replace(graph, metadata=kept), tmp_path / "float.tflite")
    ulna.quantize_model(tmp_path / "float.tflite", None, tmp_path / "int8.tflite")
    for path in (tmp_path / "float.tflite", tmp_path / "int8.tflite"):
        metadata = ulna.read(path).metadata
        np.testing.assert_equal({key: metadata[key] for key in kept}, kept)
        Interpreter(str(path)).allocate_tensors()
