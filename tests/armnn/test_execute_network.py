"""`ulna execute-network` and its tensor files."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import ulna
from tests.support.resources import model_path
from ulna.cli import main
from ulna.tools.armnn.tensor_files import read_tensor


@pytest.fixture
def execute(tmp_path, monkeypatch, capsys):
    """Runs the command on a model of two inputs; gives the status, stdout's lines and stderr."""
    b, steps = ulna.Builder(), ulna.Quantization("int8", 0.5, 1)
    x, y = b.input("x", [2, 2]), b.input("y", [2], quantization=steps)
    graph = b.build(difference=b.subtract(x, b.dequantize(y)), positive=b.relu(y, name="rectify"))
    monkeypatch.chdir(tmp_path)
    ulna.write(graph, "m.armnn")
    Path("x.txt").write_text("1 2\n3.5 4\n")
    Path("y.txt").write_text("-3,5")

    def run(flags):
        with pytest.raises(SystemExit) as stopped:
            main(["execute-network", "-c", "CpuAcc,CpuRef", "-m", "m.armnn", *shlex.split(flags)])
        out, error = capsys.readouterr()
        return stopped.value.code, out.splitlines(), error

    return run


def test_it_prints_and_saves_as_execute_network_does(execute):
    status, lines, _ = execute("-i y,x -d y.txt,x.txt -w a.txt,b.npy")
    steps = "QAsymmS8 Quantization Offset: 1 Quantization scale: 0.5"
    assert status == 0
    assert lines[lines.index("===== Network Info =====") + 1 : -1] == [
        *("Inputs in order:", f"y, [2], {steps}", "x, [2,2], Float32"),
        *("Outputs in order:", "difference, [2,2], Float32", f"positive, [2], {steps}", ""),
        *("difference: 3.000000 0.000000 5.500000 2.000000 ", "positive: 1 5 "),
    ]
    assert lines[-1].startswith("Info: Inference time: ")
    assert Path("a.txt").read_text() == "difference, Float32 : 3.000000 0.000000 5.500000 2.000000 "
    assert np.load("b.npy").tolist() == [1, 5]


def test_sets_of_files_take_turns_and_numbers_may_be_real(execute):
    Path("z.txt").write_text("1.5 -2")
    _, lines, _ = execute("-d x.txt,y.txt,x.txt,z.txt -I 3 -q -l -o positive")
    first, second = "positive: 0.000000 5.000000 ", "positive: 1.500000 0.000000 "
    assert [line for line in lines if line.startswith("positive:")] == [first, second, first]


def test_comparing_with_files_and_backends(execute):
    execute("-d x.txt,y.txt -w a.txt,b.txt")
    Path("y.txt").write_text("-3 7")
    _, lines, _ = execute("-d x.txt,y.txt -N -o positive -B CpuRef -C b.txt -w b.txt")
    assert [line.rpartition(" ")[2] for line in lines if "root mean" in line] == ["0", "1.41421"]


def test_comparing_with_litert(execute):
    _, lines, _ = execute(f"-m {model_path('tflm_micro_speech_int8.tflite')} -A -N")
    assert "Byte level root mean square error: 0" in lines


def test_layers_profile_drawing_and_threshold(execute):
    status, lines, _ = execute("-N -p -v -e --output-network-details -r 1e-9")
    assert status == 1
    assert any("filled with 0s" in line for line in lines)
    assert "rectify" in [json.loads(line)["layerName"] for line in lines if "layerGuid" in line]
    report = json.loads("".join(lines[lines.index("{") :]))["ArmNN"]
    assert report["Graph"][0]["Input 0"] == {
        "Shape": "[2]",
        "DataType": "QAsymmS8",
        "Num Dims": "1",
    }
    assert len(report["inference_measurements_#1"]["Wall clock time_#1"]["raw"]) == 1
    assert Path("m.dot").read_text().startswith("digraph")


def test_serializing(execute):
    execute("--serialize-to-armnn")
    (path,) = Path().glob("*_network.armnn")
    assert list(ulna.read(path).outputs) == ["difference", "positive"]


def test_a_flag_without_meaning_says_so(execute):
    status, _, error = execute("--tuning-level 2 -R")
    assert status == 0
    assert "--tuning-level has no meaning" in error and "--reuse-buffers has no meaning" in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-d x.txt", "sets of 2, but got 1"),
        ("-d y.txt,x.txt", "y.txt has 2 numbers, but 'x' is [2, 2] and needs 4"),
        ("-d x.txt,x.txt", "x.txt, line 2, column 1: expected a whole number from -128 to 127"),
        ("-d x.txt,absent.txt", "absent.txt"),
        ("-i x,z", "expected the input names ['x', 'y']"),
        ("-o sum", "no tensor 'sum'"),
        ("-s 1,a", "-s: expected shapes"),
        ("-s 3,3:2", "'x' is [2, 2]"),
        ("-x 1", "-x: expected 0"),
        ("-A", "needs a TFLite model"),
    ],
)
def test_a_mistake_is_named(flags, message, execute):
    status, _, error = execute(flags)
    assert status == 2
    assert message in error


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1 -2.5\r\n\r\n3e2\t4\r\n",
        "1;-2.5;\r300;4",
        '"1","-2.5"\n"300","+4"',
        "1:-2.5|300\u00a04",
        "[[1. -2.5]\n [300. 4.]]",
        "a:0, b, Float32 : 1.000000 -2.500000 300.000000 4.000000 ",
    ],
)
def test_a_tensor_file_as_people_save_it(text, tmp_path):
    (tmp_path / "x").write_bytes(text.encode())
    array = read_tensor(tmp_path / "x", "x", (2, 2), np.dtype("float32"))
    assert array.tolist() == [[1, -2.5], [300, 4]]


@pytest.mark.parametrize(
    ("data", "dtype", "message"),
    [
        (b"1 2\n3 4x", "float32", "line 2, column 3: expected a number, got '4x'"),
        (b"1 2 3 1_0", "int32", "column 7: expected a number"),
        (b"1 2 3 256", "uint8", "from 0 to 255, got '256'"),
        (b"1 2 3 1e39", "float32", "fits float32"),
        (b"1,5;2,5", "float32", "line 1.*decimal"),
        ("1 2 3 4".encode("utf-16"), "float32", "not UTF-8"),
    ],
)
def test_a_bad_tensor_file(data, dtype, message, tmp_path):
    (tmp_path / "x").write_bytes(data)
    with pytest.raises(ulna.InputError, match=message):
        read_tensor(tmp_path / "x", "x", (4,), np.dtype(dtype))
