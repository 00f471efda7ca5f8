"""The cpu backend in processes that cannot run all that the machine's CPU can."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ulna
from tests.support.command import SHAPES, save_identity
from tests.support.resources import ROOT, require
from ulna.backends.cpu.isa import cpuid, host, registry
from ulna.tools.export import export

IMAGE = np.arange(32 * 32 * 3).astype(np.int8).reshape(1, 32, 32, 3)
RUN = """
import json, sys, numpy as np, ulna
model = ulna.load(sys.argv[1], cache_dir=sys.argv[2])
scores = model.run(np.arange(32 * 32 * 3).astype(np.int8).reshape(1, 32, 32, 3))["scores"]
print(json.dumps([scores.tolist(), model.placement[0], "llvmlite" in sys.modules]))
"""
DENY_EXECUTABLE_MEMORY = """
import ctypes
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    raise SystemExit(print("null"))
"""
on_x86 = pytest.mark.skipif(host.architecture() != "x86_64", reason="CPUID is an x86 instruction")


@pytest.fixture(autouse=True)
def this_tree(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))


def python(script, *arguments, under=()):
    command = [*under, sys.executable, "-c", script, *arguments]
    return json.loads(subprocess.check_output(command, text=True))


@on_x86
def test_cpuid_agrees_with_the_kernel():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = set(next(line for line in lines if line.startswith("flags")).split())
    wanted = {"sse4a", "vaes"}.union(*(isa.requires for isa in registry.all_instruction_sets()))
    assert cpuid.features() & wanted == flags & wanted


@on_x86
@pytest.mark.parametrize(
    ("core", "isa"), [("Haswell", "avx2"), ("Haswell,-xsave", "generic"), ("Nehalem", "generic")]
)
def test_an_emulated_cpu_gets_only_its_own_instructions(core, isa, monkeypatch):
    require(shutil.which("qemu-x86_64"), "qemu-x86_64")
    # It would make NumPy's own library use the real CPU's instructions.
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)
    script = "from ulna.backends.cpu.isa import registry; print(f'\"{registry.available()[0]}\"')"
    assert python(script, under=["qemu-x86_64", "-cpu", core]) == isa


def test_cpu_declines_without_executable_memory_even_on_a_warm_cache(tmp_path):
    python(RUN, SHAPES, tmp_path)
    scores, (*_, backend, _), uses_llvm = python(RUN, SHAPES, tmp_path)
    assert (backend, uses_llvm) == ("cpu", False)
    if (found := python(DENY_EXECUTABLE_MEMORY + RUN, SHAPES, tmp_path)) is None:
        pytest.skip("PR_SET_MDWE needs Linux 6.3")
    denied_scores, (*_, backend, reason), _ = found
    assert (denied_scores, backend) == (scores, "reference")
    assert "executable memory" in reason


@pytest.mark.parametrize(
    ("machine", "bits", "name"),
    [("armv7l", 32, "armv7"), ("riscv64", 64, "riscv64"), ("x86_64", 32, "i686")],
)
def test_cpu_declines_other_architectures(machine, bits, name, monkeypatch, tmp_path):
    expected = ulna.load(SHAPES).run(IMAGE)["scores"]
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(sys, "maxsize", 2 ** (bits - 1) - 1)
    model = ulna.load(SHAPES)
    np.testing.assert_array_equal(model.run(IMAGE)["scores"], expected)
    assert {place.backend for place in model.placement} == {"reference"}
    assert name in model.placement[0].reason
    with pytest.raises(ulna.UnsupportedError, match=name):
        ulna.load(SHAPES, backends=["cpu"])
    with pytest.raises(ulna.UnsupportedError, match=name):
        ulna.load(save_identity(tmp_path / "identity.onnx", [2]), backends=["cpu"])


def test_another_architecture_can_still_export(monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    done = export(SHAPES, tmp_path, target="aarch64-linux", input_shapes={"image": IMAGE.shape})
    assert done.object.read_bytes().startswith(b"\x7fELF")
