"""Running scripts under the Python that has Debian's Arm NN."""

import json
import os
import platform
import subprocess
from pathlib import Path

import numpy as np

from tests.support.resources import require

HERE = Path(__file__).parent
PREFIX = Path(os.environ.get("ULNA_ARMNN_PREFIX", "/usr"))


def run_script(name, *arguments):
    is_installed = (PREFIX / "lib/python3/dist-packages/pyarmnn").exists()
    require(is_installed and platform.machine() == "x86_64", "Debian's Arm NN for x86-64")
    command = [PREFIX / "bin/python3", "-B", HERE / name, *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, env={})
    assert finished.returncode == 0, finished.stderr


class Jobs:
    """Models for Arm NN to run, all in one process."""

    def __init__(self, folder):
        self.folder, self.jobs = folder, {}

    def add(self, key, model, arrays, outputs=0, save=None):
        stem = self.folder / str(len(self.jobs))
        np.savez(f"{stem}-inputs.npz", *arrays)
        self.jobs[key] = {
            "model": str(model),
            "inputs": f"{stem}-inputs.npz",
            "results": f"{stem}.npz",
            "count": outputs,
            "save": save and str(save),
        }

    def run(self):
        (self.folder / "jobs.json").write_text(json.dumps(list(self.jobs.values())))
        run_script("real_armnn.py", self.folder / "jobs.json")
        return self

    def results(self, key):
        path = Path(self.jobs[key]["results"])
        assert path.exists(), path.with_suffix(".error").read_text()
        return list(np.load(path).values())
