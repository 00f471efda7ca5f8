import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import ulna
from benchmarks import (
    common,
    engines,
    generic,
    large,
    lengths,
    loading,
    models,
    networks,
    report,
    serving,
)
from benchmarks.catalog import read_catalog
from tests.runtime.helpers import backend_named
from tests.support.command import save_onnx
from tests.support.resources import SHARED, model_path
from ulna.backends.interface import Capabilities
from ulna.tools.performance import timing

ONCE = ["--rounds", "1", "--json", "results.json"]
QUICK = ["--seconds", "0", *ONCE]


def catalog_with(file):
    model_path(file)
    return [str(SHARED / "models"), "--only", file]


def results():
    return json.loads(Path("results.json").read_text())


def test_a_model_is_checked_timed_and_reported(capsys):
    assert models.main([*catalog_with("mlperf_ad01_int8.tflite"), *QUICK, "--peer", "LiteRT"]) == 0
    (found,) = results()["models"]
    assert found["ratio"] == found["seconds"]["LiteRT"] / found["seconds"]["Ulna"]
    assert found["multiply_adds"] == 2 * 640 * 128 + 6 * 128 * 128 + 2 * 128 * 8
    assert found["peak_share"] > 0
    report.main(["results.json", "--svg", "chart.svg"])
    assert "| `mlperf_ad01_int8.tflite` | tiny |" in capsys.readouterr().out
    assert f"{found['ratio']:.2f}x" in ElementTree.parse("chart.svg").getroot().itertext()


def test_an_engine_that_is_wrong_is_not_timed(monkeypatch):
    bind = engines.Ulna.bind
    monkeypatch.setattr(engines.Ulna, "bind", lambda self, arrays: bind(self, [1 - arrays[0]]))
    assert models.main([*catalog_with("mnist.onnx"), *QUICK, "--peer", "ONNX Runtime"]) == 1
    (found,) = results()["models"]
    assert list(found["seconds"]) == ["ONNX Runtime"]
    assert found["faults"]["Ulna"].startswith("wrong")


def test_the_oracle_does_not_saturate():
    folder, _, file = catalog_with("shufflenet_v2_qoperator.onnx")
    (entry,) = read_catalog([Path(folder)], [file])
    outputs = ulna.load(entry.path, backends=["reference"]).run(*entry.arrays)
    error, allowed = entry.check(list(outputs.values()))
    assert error <= allowed < 0.3


def test_no_model_counts_for_more_than_the_cap():
    assert common.capped_mean([500, 0.8]) == pytest.approx(2)


def test_functions_take_turns_in_rotating_order():
    calls = []
    functions = {name: lambda name=name: calls.append(name) for name in "ab"}
    timing.time_interleaved(functions, seconds=0, rounds=3)
    turns = [name for n, name in enumerate(calls) if calls[n - 1 : n] != [name]]
    # Each is calibrated first, and then the rounds are ab, ba and ab.
    assert "".join(turns) == "ab" + "abab"


def test_a_turn_waits_for_spinning_threads(monkeypatch):
    used = iter([0, 1, 1, 2, 2, 2])
    monkeypatch.setattr(timing.time, "process_time", lambda: next(used))
    monkeypatch.setattr(timing, "MAX_WAIT_SECONDS", 60)
    timing.wait_until_idle()
    assert next(used, None) is None


def test_loading_is_measured_cold_and_warm():
    loading.main([*catalog_with("mlperf_ad01_int8.tflite"), *ONCE, "--peer", "LiteRT"])
    costs = results()["models"][0]["costs"]
    assert list(costs) == ["Ulna, cold", "Ulna, warm", "LiteRT"]
    assert all(0 < found["first"] < found["process"] for found in costs.values())


def test_lengths_vary_from_call_to_call():
    save_onnx("m.onnx", [("Tanh", ["x"], "y")], {"x": ("float32", [1, "length"])}, ["y"])
    inputs = [{"shape": [1, 8], "dtype": "float32", "fill": "noise"}]
    entry = {"file": "m.onnx", "group": "sequence", "numbers": "fp32", "inputs": inputs}
    Path("catalog.json").write_text(json.dumps([entry]))
    lengths.main([".", "--only", "m.onnx", "--sentences", "5", *ONCE])
    assert set(results()["models"][0]["seconds"]) == {"Ulna", "ONNX Runtime"}


def test_generic_code_is_timed_beside_specialized_code_and_a_peer():
    save_onnx("m.onnx", [("Tanh", ["x"], "y")], {"x": ("float32", [1, 3, "h", "w"])}, ["y"])
    (row,) = generic.main(["image:4x6:m.onnx", "--peer", "ONNX Runtime", *QUICK])
    assert row["agrees"]
    assert set(row["seconds"]) == {"generic", "specialized", "ONNX Runtime"}


def test_serving_counts_the_calls_that_wait_for_the_compiler():
    save_onnx("m.onnx", [("Neg", ["x"], "y")], {"x": ("int64", [1, "length"])}, ["y"])
    found = serving.main(["--encoder", "m.onnx", "--seconds", "0"])["encoder"]
    assert (found["calls"], found["calls that waited for the compiler"]) == (1, 0)
    assert found["cache, MB"] > 0
    exact = backend_named("exact", capabilities=Capabilities(dynamic_shapes=False))
    found = serving.serve("encoder", Path("m.onnx"), 0, {"backends": [exact]})
    assert found["calls that waited for the compiler"] == 1


def test_large_work_is_made_once_and_checked(monkeypatch):
    image = [large.tensor((1, 3, 32, 32), "float32", "noise")]
    small = (
        large.LargeModel("vit.onnx", lambda: networks.vision_transformer(32, 128, 1), image),
        large.LargeModel("detector.onnx", lambda: networks.detector(32, 2), image),
    )
    monkeypatch.setattr(large, "LARGE_MODELS", small)
    assert large.main(["kept", *QUICK, "--peer", "ONNX Runtime"]) == 0
    assert results()["groups"]["large"]["timed"] == 2
    monkeypatch.setattr(large, "LARGE_MODELS", [small[0]._replace(source=pytest.fail)])
    assert [entry.path for entry in large.entries(Path("kept"), [])] == [Path("kept/vit.onnx")]
