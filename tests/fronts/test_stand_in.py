"""`ulna.stand_in` and `ulna exec`, each in a new process."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import onnx

from tests.support.onnx_text import parsed
from tests.support.resources import ROOT
from ulna.substitution import standing_in

WHO = """
import importlib.metadata, importlib.util
assert importlib.util.find_spec("tflite_runtime")
import onnxruntime, pyarmnn, tflite_runtime.interpreter
from ai_edge_litert.interpreter import Interpreter, load_delegate
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
import ulna.litert, ulna.onnxruntime.errors
assert Interpreter is tflite_runtime.interpreter.Interpreter is ulna.litert.Interpreter
assert InvalidArgument is ulna.onnxruntime.errors.InvalidArgument
assert importlib.metadata.version("tflite-runtime") == ulna.litert.__version__
assert importlib.util.find_spec("onnxruntime.no_such_module") is None
print(onnxruntime.__name__, pyarmnn.__name__)
"""
FRONTS = "ulna.onnxruntime ulna.pyarmnn\n"


def python(*arguments, path=()):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT / "src", *path]))}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def test_stand_in_gives_the_fronts_whether_or_not_the_engines_are_installed():
    assert python("-c", f"import ulna; ulna.stand_in(); ulna.stand_in()\n{WHO}") == (0, FRONTS, "")


def test_never_without_being_asked_and_even_if_asked_late():
    before = "import ulna.onnxruntime, ulna.litert, onnxruntime; print(onnxruntime.__name__)"
    status, out, err = python("-c", f"{before}; ulna.stand_in()\n{WHO}")
    assert (status, out) == (0, f"onnxruntime\n{FRONTS}")
    assert "keep them" in err


def test_exec_reaches_child_processes_and_keeps_the_rest(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = 7")
    untouched = "assert not {'ulna', 'numpy'} & set(sys.modules)"
    child = f"import sys\n{untouched}\n{WHO}\nulna.stand_in()\nsys.exit(sys.customized)"
    parent = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    command = [sys.executable, "-c", parent, "-c", child]
    assert python("-m", "ulna", "exec", "--", *command, path=[tmp_path]) == (7, FRONTS, "")


def under_exec(*arguments):
    return python("-m", "ulna", "exec", "--", sys.executable, *arguments)


INSTALLED_MODULES = """
import importlib.util, pathlib
def has_the_library():
    folder = importlib.util.find_spec("onnxruntime").submodule_search_locations[0]
    return any(pathlib.Path(folder, "capi").glob("libonnxruntime.so*"))
assert has_the_library()
import onnxruntime, ulna.onnxruntime
assert has_the_library()
from onnxruntime import quantization, tools
from onnxruntime.quantization.quant_utils import QuantType
assert quantization.QuantType is QuantType
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.backend import backend
assert backend.InferenceSession is ulna.onnxruntime.InferenceSession
import onnxruntime.capi.build_and_package_info
from ai_edge_litert import schema_py_generated
assert not hasattr(onnxruntime, "absent")
assert importlib.util.find_spec("onnxruntime.quantization.absent") is None
assert "onnxruntime_pybind11_state" not in pathlib.Path("/proc/self/maps").read_text()
"""


def test_an_installed_engine_keeps_its_python_modules_and_its_shared_library():
    status, _, err = under_exec("-c", INSTALLED_MODULES)
    assert status == 0, err


QUANTIZE = """
import os, sys, numpy as np, onnx, onnxruntime
from onnxruntime import quantization as q
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
source = sys.argv[1]
os.chdir(sys.argv[2])
class Samples(q.CalibrationDataReader):
    feeds = ({"x": x} for x in np.random.default_rng(1).normal(size=(3, 2, 32)).astype("f4"))
    def get_next(self):
        return next(self.feeds, None)
q.quantize_dynamic(source, "dynamic.onnx")
q.quantize_static(source, "static.onnx", Samples())
blocks = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, 32)
blocks.process()
blocks.model.save_model_to_file("blocks.onnx")
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
print(Fail.__module__.split(".")[0])
"""


def test_onnx_runtime_s_quantizers_write_their_usual_models(tmp_path):
    model = parsed("dense (float[n, 32] x) => (float[n, 8] y) { m = MatMul(x, w)  y = Tanh(m) }")
    weights = np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "float.onnx")
    for engine, run in (("onnxruntime", python), ("ulna", under_exec)):
        (tmp_path / engine).mkdir()
        status, out, err = run("-c", QUANTIZE, tmp_path / "float.onnx", tmp_path / engine)
        assert (status, out.split()[-1:]) == (0, [engine]), err
    for file in ("dynamic.onnx", "static.onnx", "blocks.onnx"):
        found, expected = (onnx.load(tmp_path / e / file).graph for e in ("ulna", "onnxruntime"))
        assert found.node == expected.node != model.graph.node
        for pair in zip(found.initializer, expected.initializer, strict=True):
            np.testing.assert_allclose(*map(onnx.numpy_helper.to_array, pair), rtol=1e-5)


TYPE_HELPER = """
import importlib.util, numpy as np, ulna
assert importlib.util.find_spec("onnxruntime") is None
ulna.stand_in()
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert TypeHelper.ort_type_to_numpy_type("tensor(float)") is np.float32
assert TypeHelper.ort_type_to_numpy_type("tensor(int64)") is np.int64
assert TypeHelper.ort_type_to_onnx_type("tensor(bfloat16)") == 16
assert importlib.util.find_spec("onnxruntime.quantization") is None
"""


def test_optimum_s_type_helper_needs_no_installed_engine(tmp_path):
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith("onnxruntime"):
            (tmp_path / package.name).symlink_to(package)
    assert python("-S", "-c", TYPE_HELPER, path=[tmp_path]) == (0, "", "")


def test_a_python_without_ulna_is_lent_it(tmp_path):
    venv.create(tmp_path)
    code = "import importlib.util; print(importlib.util.find_spec('ulna').origin)"
    command, environment = [tmp_path / "bin" / "python", "-c", code], standing_in({})
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{ROOT / 'src' / 'ulna' / '__init__.py'}\n", "")


def test_exec_of_a_missing_program(tmp_path):
    status, _, err = python("-m", "ulna", "exec", "--", str(tmp_path / "absent"))
    assert status == 2
    assert "cannot run" in err
