"""Exported models, linked into C programs that the tests write."""

import platform
import subprocess

import numpy as np
import pytest

import ulna
from tests.support.accuracy import INPUTS, TOLERANCE, layer_graph, worst_error
from tests.support.command import AWKWARD, run_command, save_identity
from tests.support.onnx_text import parsed
from tests.support.resources import model_path, tool_path
from ulna.backends.cpu.export import TARGETS
from ulna.backends.cpu.isa import registry
from ulna.ops.contraction import Conv, MatMul
from ulna.tools.export import export
from ulna.tools.inputs.noise import noise

# Each target's compiler, and what runs its programs on the oldest core that has the instructions.
MACHINES = {
    "native": (None, TARGETS[f"{platform.machine()}-linux"][0], "gcc", []),
    "native, best": (None, registry.available()[0], "gcc", []),
    "aarch64": ("aarch64-linux", "neon", "aarch64-linux-gnu-gcc", ["qemu-aarch64", "cortex-a53"]),
    "aarch64, dot": (
        "aarch64-linux",
        "neon-dot",
        "aarch64-linux-gnu-gcc",
        ["qemu-aarch64", "cortex-a76"],
    ),
    "armv7": ("armv7-linux", None, "arm-linux-gnueabihf-gcc", ["qemu-arm", "cortex-a7"]),
}
# Sizes in 64 bits, float16, a loop and an index: what might need a helper on a smaller machine.
MIXED = """mixed (int64[5] a, int64[5] b, float[5] x, int64[2] i)
    => (int64[5] q, float16[5] h, float[5] r, float[2] g, int64[5] n, float[5] s) {
    q = Div(a, b)  h = Cast<to = 10>(x)  r = Round(x)  g = Gather(x, i)  n = Cast<to = 7>(x)
    t = Constant<value = int64 {3}>()
    s = Loop(t, "", x) <body = body (int64 k, bool go, float[5] v) => (bool on, float[5] w) {
        on = Identity(go)  w = Add(v, x) }>
}"""
MIXED_INPUTS = [
    np.int64([2**40, -7, 9, 0, 5]),
    np.int64([3, 2, 2**33, 1, -5]),
    np.float32([0.5, -1.5, 3.3, 1e4, 7]),
]


def c_program(exports, models):
    """It runs each model in turn on inputs from stdin, until they end. No buffer is aligned."""
    lines = ["#include <stdio.h>", "#include <stdlib.h>", "#include <string.h>"]
    lines += [f'#include "{done.header.name}"' for done in exports]
    start, turn = [], []
    for done, model in zip(exports, models, strict=True):
        name, macro = done.name, done.name.upper()
        sizes = [f"{macro}_ARENA_BYTES", *[f"{macro}_STATE_BYTES"] * bool(model.state)]
        inputs = [f"{macro}_INPUT_{n}_BYTES" for n in range(len(model.inputs))]
        outputs = [f"{macro}_OUTPUT_{n}_BYTES" for n in range(len(model.outputs))]
        buffers = {size: size.lower() for size in sizes + inputs + outputs}
        start += [f"void *{x} = guarded({size});" for size, x in buffers.items()]
        start += [f"{name}_reset({buffers[size]});" for size in sizes[1:]]
        turn += [f"if (!fread({buffers[size]}, {size}, 1, stdin)) return 0;" for size in inputs]
        turn += [f"if ({name}_run({', '.join(buffers.values())})) return 3;"]
        turn += [f"if (((char *){x})[{size}] != 85) return 4;" for size, x in buffers.items()]
        turn += [f"fwrite({buffers[size]}, {size}, 1, stdout);" for size in outputs]
    lines += ["void *guarded(size_t n) { return (char *)memset(malloc(n + 9), 85, n + 9) + 8; }"]
    return "\n".join([*lines, "int main(void) {", *start, "for (;;) {", *turn, "}", "}", ""])


def compiled(folder, source, objects, machine="native"):
    _, _, compiler, emulator = MACHINES[machine]
    (folder / "main.c").write_text(source)
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-Wl,--fatal-warnings"]
    flags += ["-static"] if emulator else []
    command = [tool_path(compiler), *flags, "main.c", *objects, "-lm", "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)
    return [*([tool_path(emulator[0]), "-cpu", emulator[1]] if emulator else []), folder / "main"]


def linked(folder, sources, machine):
    target, isa, _, _ = MACHINES[machine]
    exports = [export(x, folder, f"model{n}", target, isa) for n, x in enumerate(sources)]
    models = [ulna.load(source) for source in sources]
    objects = [done.object for done in exports]
    return compiled(folder, c_program(exports, models), objects, machine), models


@pytest.mark.parametrize("machine", MACHINES)
def test_models_link_into_one_program_and_give_python_s_results(tmp_path, machine):
    files = ["mlperf_kws_int8.tflite", "mnist.onnx", "tflm_mnist_lstm_int8.tflite"]
    sources = [*map(model_path, files), parsed(MIXED).SerializeToString()]
    command, models = linked(tmp_path, sources, machine)
    random, given, expected = np.random.default_rng(0), [], []
    for turn in range(3):
        feeds = [[noise(shape_of(m, x), x.dtype, random) for x in m.inputs] for m in models[:-1]]
        feeds.append([*MIXED_INPUTS, np.int64([turn, -1])])
        for model, arrays in zip(models, feeds, strict=True):
            given += [array.tobytes() for array in arrays]
            expected += model.run(*arrays).values()
    rest = subprocess.run(command, input=b"".join(given), capture_output=True, check=True).stdout
    for array in expected:
        found, rest = np.frombuffer(rest[: array.nbytes], array.dtype), rest[array.nbytes :]
        if array.dtype == np.float32:
            np.testing.assert_allclose(found, array.ravel(), rtol=1e-5, atol=1e-5)
        else:
            np.testing.assert_array_equal(found, array.ravel())
    assert not rest


@pytest.mark.parametrize("machine", ["native, best", "armv7"])
def test_exported_layers_keep_the_float32_bound(tmp_path, machine):
    rng = np.random.default_rng(0)
    layers = [
        (Conv((1, 1), ((1, 1), (1, 1)), (1, 1)), (1, 12, 13, 36), (24, 3, 3, 36)),
        (MatMul(), (17, 2060), (2060, 150)),
    ]
    for op, shape, weight_shape in layers:
        weights = rng.normal(0, 0.03, weight_shape)
        graph = layer_graph(op, shape, weights, None)
        ulna.write(graph, tmp_path / "layer.armnn")
        done = export(tmp_path / "layer.armnn", tmp_path, "layer", *MACHINES[machine][:2])
        model = ulna.compile(graph, backends=["reference"])
        command = compiled(tmp_path, c_program([done], [model]), [done.object], machine)
        kinds = ("constant", "outliers", "sentinels", "zero regions", "one-hot", "not finite")
        inputs = np.float32([INPUTS[kind](rng, rng.standard_normal(shape)) for kind in kinds])
        printed = subprocess.run(command, input=inputs.tobytes(), capture_output=True).stdout
        outputs = np.frombuffer(printed, np.float32).reshape(-1, *graph.results[0].shape)
        for kind, x, y in zip(kinds, inputs, outputs, strict=True):
            assert worst_error(y, op, x, weights) <= TOLERANCE, kind


def shape_of(model, info):
    return model.default_shapes.get(info.name, info.shape)


@pytest.mark.parametrize("machine", ["native", "armv7"])
@pytest.mark.parametrize("index", [5, 2**32])
def test_a_bad_index_is_a_status(tmp_path, machine, index):
    command, _ = linked(tmp_path, [parsed(MIXED).SerializeToString()], machine)
    given = b"".join(x.tobytes() for x in [*MIXED_INPUTS, np.int64([0, index])])
    assert subprocess.run(command, input=given, capture_output=True).returncode == 3


def test_only_the_prefixed_symbols_are_visible(tmp_path, capsys):
    arguments = ["export", model_path("tflm_mnist_lstm_int8.tflite"), "-o", tmp_path / "new"]
    done = run_command(
        capsys, [*arguments, "--name", "digits", "--json", "--isa", "generic"], 0
    ).json
    assert done["target"] == f"{platform.machine()}-linux"
    listed = subprocess.run(
        [tool_path("nm"), "-gj", done["object"]], capture_output=True, text=True
    )
    assert set(listed.stdout.split()) - {"memcpy", "memset"} == {
        f"digits_{x}" for x in ("isa", "reset", "run")
    }


def test_a_model_s_names_stay_text(tmp_path):
    name = AWKWARD + "*/ ??/ \\"
    done = export(save_identity(tmp_path / "3 odd-name.onnx", [2], name=name), tmp_path)
    assert done.name == "model_3_odd_name"
    source = f'#include <stdio.h>\n#include "{done.header.name}"\n'
    source += "int main(void) { fputs(MODEL_3_ODD_NAME_OUTPUT_0_NAME, stdout); }\n"
    command = compiled(tmp_path, source, [done.object])
    assert subprocess.run(command, capture_output=True).stdout.decode() == name


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "static shapes"),
        (["--input-shape", "3..1"], "expected a range"),
        (["--input-shape", "1..3,4"], "A range needs an axis"),
        (["--input-shape", "3", "--optimize", "both"], "'speed' or 'size'"),
        (["--input-shape", "3", "--threads", "0"], "threads: expected"),
        (["--input-shape", "3", "--target", "riscv-linux"], "expected a target"),
        (["--input-shape", "3", "--target", "armv7-linux", "--isa", "avx2"], "instruction sets"),
        (["--input-shape", "3", "--name", "../up"], "expected a name"),
        (["--input-shape", "3"], "(NonZero): it needs Python"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, capsys, flags, message):
    path = tmp_path / "model.onnx"
    path.write_bytes(
        parsed("g (float[n] x) => (int64[1, ?] y) { y = NonZero(x) }").SerializeToString()
    )
    assert message in run_command(capsys, ["export", path, "-o", tmp_path, *flags], 2).err
    assert list(tmp_path.iterdir()) == [path]


ATTENTION = """attend
    (float[1,4,20,16] many, float[1,2,130,16] k, float[1,2,130,16] v, int64[1] used)
    => (float[1,4,20,16] prompt, float[1,4,1,16] step) {
    prompt = Attention<is_causal = 1>(many, k, v, "", "", "", used)
    axes = Constant<value = int64[1] {2}>()  one = ReduceMax(many, axes)
    step = Attention(one, k, v)
}"""


@pytest.mark.parametrize(
    "machine",
    [
        "native, best",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("aarch64", "armv7")),
    ],
)
def test_exported_attention(tmp_path, machine):
    source = parsed(ATTENTION, opset=24).SerializeToString()
    command, (model,) = linked(tmp_path, [source], machine)
    random = np.random.default_rng(0)
    arrays = [*(noise(x.shape, x.dtype, random) for x in model.inputs[:3]), np.int64([120])]
    arrays[2][0, 1, 125, 3] = np.nan
    given = b"".join(array.tobytes() for array in arrays)
    found = subprocess.run(command, input=given, capture_output=True, check=True).stdout
    prompt, step = ulna.load(source, backends=["reference"]).run(*arrays).values()
    assert (np.isnan(prompt).sum(), np.isnan(step).sum()) == (0, 2)
    wanted = np.concatenate([prompt, step], axis=None)
    np.testing.assert_allclose(np.frombuffer(found, np.float32), wanted, atol=1e-5)
