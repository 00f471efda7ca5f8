"""Run the `check_` files, which need PyTorch, in one process of the environment that has it."""

import os
import subprocess

import pytest

from tests.support.resources import ROOT, torch_models_python


@pytest.mark.slow
def test_the_checks_that_need_pytorch_pass():
    checks = sorted((ROOT / "tests" / "pytorch").glob("check_*.py"))
    command = [torch_models_python(), "-m", "pytest", "-q", "--noconftest", *checks]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
