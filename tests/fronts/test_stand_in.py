"""`ulna.stand_in` and `ulna exec`, each in a new process."""

import os
import subprocess
import sys
import venv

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
