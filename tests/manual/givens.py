"""What a page takes for granted before its examples, and what must be true after them."""

_SHAPES_IMAGE = "image = np.zeros((1, 32, 32, 3), np.int8)"

BEFORE = {
    "api.md": """
import os
fd = os.memfd_create("frame")
os.ftruncate(fd, 32 * 32 * 3)
""",
    "arithmetic.md": "pixels = np.zeros((1, 32, 32, 3))",
    "from-arm-nn.md": _SHAPES_IMAGE,
    "from-litert.md": _SHAPES_IMAGE,
    "from-onnxruntime.md": "image = np.zeros((1, 3, 224, 224), np.float32)",
    "onnx.md": """
from ulna.formats.onnx import operators, registry
from ulna.formats.onnx.node import OnnxNode
from ulna.ir.dims import product
from ulna.ir.nodes import Value
from ulna.ops.movement import reshape
ids = mask = types = np.ones((1, 4), np.int64)
operator = registry.operator
del operators.translations()["", "Flatten"]
""",
    "tflite.md": """
image = np.zeros((1, 224, 224, 3), np.uint8)
tokens = np.int32([1, 2])
""",
}

AFTER = {
    "extending.md": """
from pathlib import Path
from tests.support.onnx_text import parsed
text = "g (float[2] x) => (float[2] y) { y = com.example.TanhShrink<alpha = 2.0>(x) }"
model = ulna.load(parsed(text).SerializeToString(), backends=["cpu"], cache_dir=False)
np.testing.assert_allclose(model.run([0, 1])["y"], [0, 1 - 2 * np.tanh(1)], rtol=1e-6)

from tests.support.command import SHAPES
from ulna.backends import cpu
from ulna.backends.cpu import lowering
usual = lowering.all_algorithms()
lowering.all_algorithms = lambda: (*usual, Textbook)
x, weights = np.arange(35, dtype="f").reshape(5, 7), np.arange(140, dtype="f").reshape(7, 20)
b = ulna.Builder()
model = ulna.compile(b.build(y=b.input("x", [5, 7]) @ b.constant(weights)), dump_dir="dump")
np.testing.assert_array_equal(model.run(x)["y"], x @ weights)
assert any("Textbook" in path.read_text() for path in Path("dump").glob("*.schedules"))

if cpu.host.architecture() == "x86_64":
    graph = ulna.read(SHAPES)
    image = np.random.default_rng(0).integers(-128, 128, (1, 32, 32, 3), np.int8)
    expected = ulna.compile(graph, outputs=["conv3"], backends=["reference"]).run(image)
    cpu.isa.registry.instruction_set = lambda *chosen: Sse4()
    model = ulna.compile(graph, outputs=["conv3"], backends=["cpu"], dump_dir="sse4")
    assert "ymm" not in next(Path("sse4").glob("*.s")).read_text()
    found = model.run(image)
    np.testing.assert_equal(found, expected)
""",
    "onnx.md": """
from tests.support.onnx_text import check
check("g (float[2, 3, 4] x) => (float[2, 12] y) { y = Flatten(x) }", [np.ones((2, 3, 4), "f")])
""",
    "optimizer.md": """
from ulna.passes import pipeline
pipeline.EXACT += (drop_double_negation,)
b = ulna.Builder()
model = ulna.compile(b.build(y=b.unary("exp", -(-b.input("x", [2])))), backends=["reference"])
assert [node.op.function for node in model.optimized_graph()[0].nodes] == ["exp"]
""",
    "tflite.md": """
from tests.support.tflite_files import Tensor, one_operator
from flatbuffers import flexbuffers
settings = bytes(flexbuffers.Dumps({"factor": 2}))
for name, expected in {"Scale": [2, 4, 12], "Median": 2}.items():
    file = one_operator(name, [Tensor((3,))], [Tensor(np.shape(expected))], settings)
    (found,) = ulna.load(file).run([1, 2, 6]).values()
    assert found.tolist() == expected
""",
}
