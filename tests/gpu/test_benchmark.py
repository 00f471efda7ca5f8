"""The GPU benchmark's plumbing, which is all that can be tried without a GPU."""

import os
import subprocess
import sys

import pytest

from benchmarks import gpu
from benchmarks.catalog import read_catalog
from tests.support.resources import model_path, torch_python

IN_PYTORCH = """
import sys
from pathlib import Path
import torch
from benchmarks.catalog import read_catalog
from benchmarks.gpu_torch import bind_torch

torch.set_num_threads(1)
for path in map(Path, sys.argv[1:]):
    (entry,) = read_catalog([path.parent], [path.name])
    print(entry.check(bind_torch(path, entry.arrays, in_float32=True, device="cpu")()).holds)
"""


def test_the_pytorch_baseline_agrees_with_a_models_own_engine():
    paths = map(model_path, ("mlperf_kws_int8.tflite", "mediapipe_selfie_segmentation.tflite"))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [torch_python(), "-c", IN_PYTORCH, *paths]
    assert subprocess.check_output(command, env=environment, text=True).split() == ["True"] * 2


@pytest.mark.parametrize(
    ("litert", "baseline", "ratio"), [(3.0, "WebGPU", 1.5), (None, "PyTorch", 4.0)]
)
def test_pytorch_is_the_baseline_only_where_webgpu_fails(monkeypatch, litert, baseline, ratio):
    path, times = model_path("mlperf_kws_int8.tflite"), {"Ulna": 2, "LiteRT": litert, "PyTorch": 8}
    monkeypatch.setattr(gpu, "time_engines", lambda engines, *_: times[next(iter(engines))])
    result = gpu.measure(*read_catalog([path.parent], [path.name]), 32, None, 0)
    assert (result["baseline"], result["ratio"]) == (baseline, ratio)
