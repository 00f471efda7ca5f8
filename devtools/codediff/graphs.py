"""Small ONNX models that reach every kind of kernel. The batch or row count, `n`, is open.

The sizes matter: each layer is just large enough for the algorithm that it is meant to get.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

_HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
_SCALES = "float s = {0.05}, float t = {0.002}, int8 z = {-3}, int8 o = {0}, uint8 u = {121}"
_SAME = "pads = [1, 1, 1, 1]"


class BuiltIn(NamedTuple):
    """`weights` gives the dtype, standard deviation and shape of each random constant."""

    text: str
    weights: dict[str, tuple[str, float, tuple[int, ...]]]
    n: int = 1
    is_quantized: bool = False

    def parsed(self) -> onnx.ModelProto:
        return onnx.parser.parse_model(_HEADER + self.text)

    def serialized(self) -> bytes:
        model, random = self.parsed(), np.random.default_rng(0)
        for name, (dtype, deviation, shape) in self.weights.items():
            values = random.normal(0, deviation, shape)
            if dtype != "float32":
                values = np.rint(values).clip(-127, 127) + 128 * (dtype == "uint8")
            model.graph.initializer.append(numpy_helper.from_array(values.astype(dtype), name))
        return model.SerializeToString()


def _floats(**shapes: tuple[int, ...]) -> dict[str, tuple[str, float, tuple[int, ...]]]:
    return {name: ("float32", 0.1, shape) for name, shape in shapes.items()}


GRAPHS = {
    # A large GEMM, a small one with an epilogue, and one so narrow that it is a reduction.
    "gemm_float": BuiltIn(
        """g (float[n, 256] x) => (float[n, 2] y) {
            a = MatMul(x, large)
            b = Gemm(a, small, bias)
            c = Tanh(b)
            y = MatMul(c, narrow)
        }""",
        _floats(large=(256, 256), small=(256, 70), bias=(70,), narrow=(70, 2)),
        n=23,
    ),
    # Weights that can saturate a byte product, weights that cannot, and ones with a zero point.
    "gemm_int8": BuiltIn(
        f"""g (int8[n, 64] x) => (int8[n, 24] y) <{_SCALES}> {{
            a = QLinearMatMul(x, s, z, wide, t, o, s, z)
            b = QLinearMatMul(a, s, z, small, t, o, s, z)
            y = QLinearMatMul(b, s, z, unsigned, t, u, s, z)
        }}""",
        {
            "wide": ("int8", 45, (64, 48)),
            "small": ("int8", 8, (48, 40)),
            "unsigned": ("uint8", 70, (40, 24)),
        },
        n=21,
        is_quantized=True,
    ),
    "gemm_block_quantized": BuiltIn(
        """g (float[n, 96] x) => (float[n, 43] y) {
            y = com.microsoft.MatMulNBits<K = 96, N = 43, bits = 4, block_size = 32>(x, codes, s)
        }""",
        {"codes": ("uint8", 60, (43, 3, 16)), **_floats(s=(129,))},
        n=3,
    ),
    "winograd_float": BuiltIn(
        f"""g (float[n, 64, 28, 28] x) => (float[n, 64, 28, 28] y) {{
            a = Conv<{_SAME}>(x, w, bias)
            y = Relu(a)
        }}""",
        _floats(w=(64, 64, 3, 3), bias=(64,)),
    ),
    "winograd_int8": BuiltIn(
        f"""g (int8[n, 96, 28, 28] x) => (int8[n, 96, 28, 28] y) <{_SCALES}> {{
            y = QLinearConv<{_SAME}>(x, s, z, w, t, o, s, z)
        }}""",
        {"w": ("int8", 40, (96, 96, 3, 3))},
        is_quantized=True,
    ),
    # An inverted residual block, large enough to be run row by row as a chain, and pools.
    "depthwise_float": BuiltIn(
        f"""g (float[n, 3, 192, 192] x) => (float[n, 16, 1, 1] y) {{
            a = Conv<{_SAME}, strides = [2, 2]>(x, stem)
            b = Conv(a, expand)
            c = HardSwish(b)
            d = Conv<{_SAME}, group = 96>(c, depthwise)
            e = Conv(d, project)
            f = Add(a, e)
            g = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(f)
            y = GlobalAveragePool(g)
        }}""",
        _floats(
            stem=(16, 3, 3, 3),
            expand=(96, 16, 1, 1),
            depthwise=(96, 1, 3, 3),
            project=(16, 96, 1, 1),
        ),
    ),
    "depthwise_int8": BuiltIn(
        f"""g (int8[n, 16, 56, 56] x) => (int8[n, 24, 28, 28] y) <{_SCALES}> {{
            a = QLinearConv<{_SAME}, group = 16, strides = [2, 2]>(x, s, z, depthwise, t, o, s, z)
            b = QLinearConv(a, s, z, project, t, o, s, z)
            y = com.microsoft.QLinearSigmoid(b, s, z, t, z)
        }}""",
        {"depthwise": ("int8", 45, (16, 1, 3, 3)), "project": ("int8", 45, (24, 16, 1, 1))},
        is_quantized=True,
    ),
    "attention": BuiltIn(
        """g (int64[n] tokens) => (float[2, n, 32] y) <int64[3] heads = {-1, 2, 32}> {
            a = Gather(table, tokens)
            b = LayerNormalization(a, gain)
            c = Reshape(b, heads)
            q = Transpose<perm = [1, 0, 2]>(c)
            k = Transpose<perm = [1, 2, 0]>(c)
            scores = MatMul(q, k)
            p = Softmax(scores)
            d = MatMul(p, q)
            y = Gelu(d)
        }""",
        _floats(table=(50, 64), gain=(64,)),
        n=20,
    ),
    "loops": BuiltIn(
        """g (float[n, 1, 8] x, int64 turns, bool flag) => (float[1, 1, 16] y)
        <bool go = {1}> {
            all, h = LSTM<hidden_size = 16>(x, w, r)
            grown = Loop(turns, go, h) <body = b (int64 i, bool c, float[1, 1, 16] a)
                => (bool again, float[1, 1, 16] e) { again = Identity(c)  e = Sigmoid(a) }>
            y = If(flag) <
                then_branch = t () => (float[1, 1, 16] p) { p = Exp(grown) },
                else_branch = f () => (float[1, 1, 16] q) { q = Neg(grown) }>
        }""",
        _floats(w=(1, 64, 8), r=(1, 64, 16)),
        n=6,
    ),
    "sort_scan_scatter": BuiltIn(
        """g (float[n, 40] x) => (float[n, 40] y, int64[n, 1] best, float[1, 40] sums)
        <int64[1] k = {5}, int64 one = {1}, int64[1] rows = {0}> {
            values, places = TopK(x, k)
            running = CumSum(x, one)
            y = ScatterElements<axis = 1>(running, places, values)
            best = ArgMax<axis = 1>(y)
            sums = ReduceSum(y, rows)
        }""",
        {},
        n=7,
    ),
}
