"""`python -m benchmarks.fetch`, against sources on this machine."""

import hashlib
import inspect
import itertools
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import ulna
from benchmarks import fetch
from benchmarks.catalog import read_catalog
from tests.support.file_server import COMMIT, hub_environment, serving
from tests.support.resources import ROOT, catalog, model_path

PHOTO = (ROOT / "examples" / "shapes" / "sample.png").read_bytes()
REPOSITORY = {"repository": "owner/repo", "commit": COMMIT}


def sha256(contents):
    return hashlib.sha256(contents).hexdigest()


def item(file, contents=None, **source):
    inputs = [{"shape": [1, 3, 224, 224], "dtype": "float32", "fill": "photo"}]
    facts = {"group": "float", "numbers": "fp32", "inputs": inputs, "licence": "MIT"}
    checksum = {"sha256": sha256(contents)} if contents else {}
    return {"file": file, **facts, "source": source, **checksum}


def from_github(file, contents):
    return item(file, contents, kind="github", path=file, **REPOSITORY)


def arguments(folder, address, models, samples=()):
    (folder / "models.json").write_text(json.dumps(models))
    (folder / "samples.json").write_text(json.dumps(samples))
    return [str(folder / "out"), f"--manifest={folder}", f"--github={address}"]


def tiny_resnet():
    """A checkpoint with one basic block in each stage."""
    random, tensors = np.random.default_rng(0), {}
    layers = [("conv1", "bn1", 3, 7)]
    for stage in range(1, 5):
        block = f"layer{stage}.0"
        layers += [(f"{block}.conv{n}", f"{block}.bn{n}", 4, 3) for n in (1, 2)]
        layers += [(f"{block}.downsample.0", f"{block}.downsample.1", 4, 1)] * (stage > 1)
    for conv, norm, inputs, size in layers:
        tensors[f"{conv}.weight"] = random.normal(0, 0.2, (4, inputs, size, size))
        for name in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{name}"] = random.uniform(0.5, 1, 4)
    tensors |= {"fc.weight": random.normal(0, 1, (5, 4)), "fc.bias": np.zeros(5)}
    return safetensors.numpy.save({name: np.float32(x) for name, x in tensors.items()})


def test_every_kind_of_source_gives_a_catalog_that_the_benchmarks_take(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("photos/a.png", PHOTO)
        wheel.writestr("photos-1.0.dist-info/METADATA", "Name: photos\nVersion: 1.0\n")
        wheel.writestr("photos-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    checkpoint, weights = tiny_resnet(), {"kind": "huggingface", "path": "w", **REPOSITORY}
    built = {"architecture": "resnet", "weights": weights, "weights_sha256": sha256(checkpoint)}
    models = [
        from_github("unwanted.onnx", b"never asked for"),
        item("net_fp32.onnx", kind="timm", **built),
        item("net_qdq.onnx", kind="quantized", model="net_fp32.onnx", photos=["a.png"]),
    ]
    samples = [
        item("a.png", PHOTO, kind="wheel", requirement="photos==1.0", path="photos/a.png"),
        from_github("labels.txt", b"star"),
    ]
    files = {f"/owner/repo/resolve/{COMMIT}/w": checkpoint}
    files[f"/owner/repo/raw/{COMMIT}/labels.txt"] = b"star"
    with serving(files) as address:
        environment = os.environ | hub_environment(address, tmp_path / "hub")
        environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
        options = [*arguments(tmp_path, address, models, samples), "--only=*qdq*"]
        command = [sys.executable, "-m", "benchmarks.fetch", *options]
        subprocess.run(
            command, env=environment | {"PYTHONPATH": str(ROOT / "src")}, cwd=ROOT, check=True
        )
    assert (tmp_path / "out" / "samples" / "labels.txt").read_bytes() == b"star"
    (real,), (quantized,) = (
        ulna.load(entry.path, backends=["reference"]).run(*entry.arrays).values()
        for entry in read_catalog([tmp_path / "out" / "models"])
    )
    assert real.shape == (1, 5)
    assert 0 < np.linalg.norm(quantized - real) < 0.2 * np.linalg.norm(real)


def test_a_bad_download_leaves_nothing_and_stops_no_other(tmp_path, capsys):
    served = {"altered": b"other", "good": b"right"}
    files = {f"/owner/repo/raw/{COMMIT}/{name}": contents for name, contents in served.items()}
    models = [from_github(name, b"right") for name in ("absent", "altered", "good")]
    with serving(files) as address:
        assert fetch.main(arguments(tmp_path, address, models)) == 1
    absent, altered, good, _ = capsys.readouterr().out.splitlines()
    assert "404" in absent and "its SHA-256 is" in altered and good.endswith("downloaded")
    assert {path.name for path in tmp_path.glob("out/models/*")} == {"catalog.json", "good"}


def test_a_right_file_is_kept_and_a_damaged_one_is_replaced(tmp_path):
    (folder := tmp_path / "out" / "models").mkdir(parents=True)
    (folder / "kept").write_bytes(b"right")
    (folder / "damaged").write_bytes(b"ri")
    models = [from_github(name, b"right") for name in ("kept", "damaged")]
    with serving({f"/owner/repo/raw/{COMMIT}/damaged": b"right"}) as address:
        assert fetch.main(arguments(tmp_path, address, models)) == 0
    assert (folder / "damaged").read_bytes() == b"right"


def test_the_manifest_pins_every_source():
    samples = json.loads((fetch.MANIFEST / "samples.json").read_text())
    for entry in itertools.chain(catalog().values(), samples):
        fields = dict(entry["source"])
        kind = fields.pop("kind")
        inspect.signature(getattr(fetch.Fetcher, f"_from_{kind}")).bind(None, **fields)
        assert entry["licence"]
        assert kind == "quantized" or len(entry.get("sha256") or fields["weights_sha256"]) == 64


@pytest.mark.parametrize("file", [file for file, entry in catalog().items() if "sha256" in entry])
def test_a_catalog_model_has_the_manifests_checksum(file):
    assert sha256(model_path(file).read_bytes()) == catalog()[file]["sha256"]
