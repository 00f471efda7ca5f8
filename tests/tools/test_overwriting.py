from pathlib import Path

import numpy as np
import pytest

from tests.support.command import save_identity


@pytest.mark.parametrize(
    "command",
    [
        "run m.onnx x.npz -o x.npz",
        pytest.param("run m.onnx x=x.npz -o link.npz", marks=pytest.mark.linux),
        "run m.onnx batch -o batch",
        "convert m.armnn m.armnn",
        "profile m.onnx --trace m.onnx",
        "profile m.onnx x.npz --trace x.npz",
        "inspect m.onnx --dot ./m.onnx",
        "export m.onnx",
        "execute-network -m m.onnx -c CpuRef -w m.onnx",
    ],
)
def test_a_command_does_not_overwrite_the_users_files(ulna_command, command):
    ulna_command("convert", save_identity("m.onnx", [2]), "m.armnn")
    Path("batch").mkdir()
    for name in ("x.npz", "batch/a.npz", "batch/a.npz.npz"):
        np.savez(name, x=np.float32([1, 2]))
    if "link" in command:
        Path("link.npz").symlink_to("x.npz")
    Path("m.h").write_text("int mine(void);")

    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*.*")}

    before = contents()
    assert "choose another" in ulna_command(*command.split(), status=2).err
    assert contents() == before


def test_an_export_replaces_an_earlier_one(ulna_command):
    for size in (2, 3):
        ulna_command("export", save_identity("m.onnx", [size]))
    assert "M_INPUT_0_COUNT 3" in Path("m.h").read_text()
