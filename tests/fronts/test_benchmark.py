import json

import pytest

from benchmarks import fronts
from tests.support.resources import model_path


@pytest.mark.parametrize("file", ["mlperf_ad01_int8.tflite", "mnist.onnx"])
def test_each_front_is_checked_and_timed(file, tmp_path):
    path, saved = model_path(file), tmp_path / "results.json"
    quick = ["--seconds", "0", "--rounds", "1", "--json", str(saved)]
    status = fronts.main([str(path.parent), "--only", file, *quick])
    results = json.loads(saved.read_text())["fronts"]
    assert [result["front"] for result in results] == list(fronts.FRONTS[path.suffix])
    assert status == (not all(result["within"] for result in results))
