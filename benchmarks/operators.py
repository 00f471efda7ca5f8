"""Time each family of operators, as one-operator ONNX models, on a small and a large input."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import common, models
from benchmarks.catalog import Entry
from ulna.ir.types import Array

# An operator is reported if the fastest peer is more than this many times as fast as Ulna.
ALLOWED_GAP = 1.5


class Scale(NamedTuple):
    """Images are `[1, channels, side, side]`, and matrices `[rows, width]`."""

    channels: int
    side: int
    rows: int
    width: int


SCALES = {"small": Scale(16, 14, 16, 64), "large": Scale(64, 112, 512, 1024)}

# A tuple is the shape of a float input, an array is an initializer, and None is an omitted input.
Operand = tuple[int, ...] | Array | None


class Case(NamedTuple):
    operator: str
    operands: Sequence[Operand]
    attributes: Mapping[str, Any] = {}
    variant: str = ""
    outputs: int = 1
    opset: int = 23
    domain: str = ""

    def model(self, is_dynamic: bool = False) -> onnx.ModelProto:
        names = ["" if x is None else f"x{n}" for n, x in enumerate(self.operands)]
        named = list(zip(names, self.operands, strict=True))
        results = [f"y{n}" for n in range(self.outputs)]
        declared = with_open_axes if is_dynamic else tuple
        graph = helper.make_graph(
            [
                helper.make_node(
                    self.operator, names, results, domain=self.domain, **self.attributes
                )
            ],
            self.operator,
            [
                helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, declared(x))
                for name, x in named
                if isinstance(x, tuple)
            ],
            [onnx.ValueInfoProto(name=name) for name in results],
            [numpy_helper.from_array(x, name) for name, x in named if isinstance(x, np.ndarray)],
        )
        versions = {"": self.opset, "com.microsoft": 1, "ai.onnx.ml": 3}
        opsets = [helper.make_opsetid(*each) for each in versions.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return onnx.shape_inference.infer_shapes(model)


def with_open_axes(shape: tuple[int, ...]) -> tuple[int | str, ...]:
    """Axes of equal size get one name. Short axes and an image's channels stay fixed."""
    return tuple(
        size if size <= 4 or (axis == 1 and len(shape) > 3) else f"n{size}"
        for axis, size in enumerate(shape)
    )


def weights(*shape: int) -> Array:
    return np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32)


def indices(limit: int, *shape: int) -> Array:
    return np.random.default_rng(0).integers(0, limit, shape)


def on_matrices(rows: int, width: int) -> Iterator[Case]:
    matrix, vector, last = (rows, width), weights(width), np.array([-1])
    for name in ("Relu", "Sigmoid", "Tanh", "Exp", "Erf", "Gelu", "HardSwish", "Mish", "Sin"):
        yield Case(name, [matrix])
    yield Case("Add", [matrix, matrix])
    yield Case("Mul", [matrix, (rows, 1)], variant="broadcast")
    yield Case("Pow", [matrix, np.array(2, np.float32)])
    yield Case("Less", [matrix, matrix])
    yield Case("Where", [indices(2, *matrix) > 0, matrix, matrix])
    yield Case("Cast", [matrix], {"to": onnx.TensorProto.FLOAT16})
    yield Case("QuantizeLinear", [matrix, np.array(0.01, np.float32)])
    yield Case("DynamicQuantizeLinear", [matrix], outputs=3)
    for name in ("ReduceSum", "ReduceMax", "ReduceL2"):
        yield Case(name, [matrix, last])
    yield Case("ReduceMean", [matrix, np.array([0])], variant="columns")
    yield Case("ArgMax", [matrix], {"axis": 1})
    yield Case("TopK", [matrix, np.array([5])], outputs=2)
    yield Case("CumSum", [matrix, np.array(1)])
    yield Case("Softmax", [matrix])
    yield Case("LogSoftmax", [matrix])
    yield Case("LayerNormalization", [matrix, vector, vector])
    yield Case("RMSNormalization", [matrix, vector])
    yield Case("LpNormalization", [matrix])
    yield Case("MatMul", [matrix, weights(width, width)])
    codes = indices(256, width, width // 32, 16).astype(np.uint8)
    blocks = {"K": width, "N": width, "bits": 4, "block_size": 32}
    for variant, shape in (("one row", (1, width)), ("", matrix)):
        operands = [shape, codes, weights(width, width // 32)]
        yield Case("MatMulNBits", operands, blocks, variant, domain="com.microsoft")
    yield Case("Einsum", [matrix, matrix], {"equation": "ik,jk->ij"})
    yield Case("Det", [(rows, 4, 4)])
    yield Case("Transpose", [matrix])
    yield Case("Concat", [matrix, matrix], {"axis": 1})
    yield Case("Tile", [matrix, np.array([1, 2])])
    yield Case("Trilu", [matrix])
    yield Case("Gather", [matrix, indices(rows, rows)])
    yield Case("GatherElements", [matrix, indices(width, *matrix)], {"axis": 1})
    yield Case("ScatterND", [matrix, np.arange(0, rows, 2)[:, None], (rows // 2, width)])
    yield Case("NonZero", [matrix])
    yield Case("Unique", [(rows * 16,)], outputs=4)
    limits = np.array([20]), np.float32([0.5])
    yield Case("NonMaxSuppression", [(1, 4 * rows, 4), (1, 4, 4 * rows), *limits])
    yield Case("DFT", [(*matrix, 1)], {"onesided": 1})
    yield Case("STFT", [(1, rows * 64, 1), np.array(width // 4), vector])
    heads = (1, 8, rows, 64)
    yield Case("Attention", [heads] * 3, {"is_causal": 1})
    yield Case("RotaryEmbedding", [heads, *[weights(rows, 32)] * 2, indices(rows, 1, rows)])
    hidden = width // 4
    for name, gates in (("LSTM", 4), ("GRU", 3)):
        stored = [weights(1, gates * hidden, hidden)] * 2
        yield Case(name, [(rows, 1, hidden), *stored], {"hidden_size": hidden})


def on_images(channels: int, side: int) -> Iterator[Case]:
    image, vectors = (1, channels, side, side), [np.abs(weights(channels)) + 1] * 4
    padded, halving = {"pads": [1] * 4}, {"strides": [2, 2]}
    filters = weights(channels, channels, 3, 3)
    yield Case("Conv", [image, filters], padded)
    yield Case("Conv", [image, filters[:, :1]], padded | {"group": channels}, "depthwise")
    yield Case("ConvTranspose", [image, filters], halving)
    yield Case("DeformConv", [image, filters, (1, 18, side, side)], padded)
    for name in ("MaxPool", "AveragePool"):
        yield Case(name, [image], padded | halving | {"kernel_shape": [3, 3]})
    yield Case("GlobalAveragePool", [image])
    yield Case("BatchNormalization", [image, *vectors])
    yield Case("InstanceNormalization", [image, *vectors[:2]])
    yield Case("GroupNormalization", [image, *vectors[:2]], {"num_groups": 4})
    yield Case("LRN", [image], {"size": 5})
    for mode in ("nearest", "linear", "cubic"):
        yield Case("Resize", [image, None, np.float32([1, 1, 2, 2])], {"mode": mode}, mode)
    yield Case("GridSample", [image, (1, side, side, 2)])
    corners = np.sort(indices(side, side, 2, 2), 1).reshape(side, 4).astype(np.float32)
    bins = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    yield Case("RoiAlign", [image, corners, indices(1, side)], bins, opset=16)
    yield Case("Col2Im", [(1, 9 * 4, side * side), np.array([side] * 2), np.array([3, 3])], padded)
    yield Case("Pad", [image, np.array([0, 0, 1, 1] * 2)], {"mode": "reflect"})
    yield Case("DepthToSpace", [image], {"blocksize": 2})


def entries(folder: Path, only: Sequence[str]) -> Iterator[Entry]:
    """Each chosen model, written into `folder`."""
    for size, scale in SCALES.items():
        for case in (*on_matrices(scale.rows, scale.width), *on_images(scale.channels, scale.side)):
            name = "-".join(filter(None, (case.operator, case.variant, size)))
            if any(fnmatch(text, glob) for glob in only or "*" for text in (name, size)):
                onnx.save(case.model(), path := folder / f"{name}.onnx")
                shapes = (x for x in case.operands if isinstance(x, tuple))
                inputs = [{"shape": x, "dtype": "float32", "fill": "noise"} for x in shapes]
                yield Entry(path, size, "fp32", inputs, folder)


def main(argv: Sequence[str] | None = None) -> int:
    parser = common.parser_for(__doc__, reads_catalog=False)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each engine and model")
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args(argv)
    common.limit_peers(arguments)
    with tempfile.TemporaryDirectory() as folder:
        results = models.measure_all(entries(Path(folder), arguments.only), arguments)
    behind = [r["file"] for r in results if r.get("ratio", 1) * ALLOWED_GAP < 1]
    print(f"\nMore than {ALLOWED_GAP} times slower than a peer: {', '.join(behind) or 'none'}")
    return models.summarize(results, arguments)


if __name__ == "__main__":
    sys.exit(main())
