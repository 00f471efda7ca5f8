"""Real models on the gpu backend.

A software driver takes minutes over them all, so it gets a few, unless ULNA_GPU_ALL is set.
"""

import os
from fnmatch import fnmatch

import pytest

import ulna
from benchmarks.catalog import Entry
from benchmarks.gpu import MODELS
from tests.support.backends import assert_same
from tests.support.resources import catalog, model_path, sample_path
from ulna.backends.gpu.device.adapters import open_device

CATALOG = catalog()
QUICK = ("mlperf_resnet8_fp32", "mlperf_kws_int8", "mlperf_ad01_int8", "minilm_l6_fp32")
ALONE = [file for file in CATALOG if any(fnmatch(file, pattern) for pattern in MODELS)]
TIMED = [file for file, entry in CATALOG.items() if entry["group"] != "untimed"]
CONVOLUTIONAL = [
    *(file for file in TIMED if CATALOG[file]["group"] != "sequence"),
    *(file for file in TIMED if file.startswith(("vittrack", "ppocr"))),
]


def entry_for(file):
    is_software = open_device(None, {}).limits.is_software
    if is_software and not file.startswith(QUICK) and not os.environ.get("ULNA_GPU_ALL"):
        pytest.skip("too slow on a software driver; set ULNA_GPU_ALL")
    facts, samples = CATALOG[file], sample_path("chelsea.png").parent
    return Entry(model_path(file), facts["group"], facts["numbers"], facts["inputs"], samples)


@pytest.mark.parametrize("file", dict.fromkeys(ALONE + CONVOLUTIONAL))
@pytest.mark.slow
def test_a_model_agrees_with_its_own_engine(file):
    entry = entry_for(file)
    model = ulna.load(entry.path, backends=["gpu"] if file in ALONE else ["gpu", "cpu"])
    found = entry.check(list(model.run(*entry.arrays).values()))
    assert found.holds, found
    backends = [place.backend for place in model.placement]
    assert "gpu" in backends
    assert not any("failed" in (place.reason or "") for place in model.placement)


@pytest.mark.parametrize("rounding", ["nearest", "reference"])
@pytest.mark.parametrize("file", [f for f in ALONE if CATALOG[f]["numbers"] in ("int8", "uint8")])
def test_an_integer_model_gives_the_same_bits(file, rounding):
    """The reference backend stands for the cpu one, which other tests hold to the same bits."""
    entry = entry_for(file)
    graph = ulna.read(entry.path)
    inner = [name for name, value in graph.tensors.items() if value.node and value.quantization]
    options = {"rounding": rounding, "outputs": [*graph.outputs, inner[len(inner) * 3 // 4]]}
    # Reference rounding has fully connected layers in float64.
    backends = ["gpu"] if rounding == "nearest" else ["gpu", "reference"]
    found, wanted = (
        ulna.load(entry.path, backends=chosen, **options).run(*entry.arrays)
        for chosen in (backends, ["reference"])
    )
    for name, array in found.items():
        assert_same(array, wanted[name], what=name)
