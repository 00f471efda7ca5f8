"""The gpu backend's implementation of `codegen.arithmetic`, in WGSL."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.backends.codegen.arithmetic import Arithmetic, clamp, fixed_point
from ulna.backends.codegen.float16 import round_to_half
from ulna.backends.codegen.kernel_key import rescale_facts
from ulna.backends.gpu.kernels.mathematics import FUNCTIONS
from ulna.backends.gpu.wgsl.function import Function, call
from ulna.backends.gpu.wgsl.scalar import Scalar, Variable
from ulna.ir.nodes import Node
from ulna.ir.types import FLOAT16, FLOAT32, INT32, INT64, UINT32, DType, is_half
from ulna.ops.quantized import Rescale

_EXACT_FUNCTIONS = ("round", "floor", "ceil", "trunc", "sqrt")
# float32 holds every integer up to this magnitude exactly.
_WHOLE = 2**24


class ScalarArithmetic(Arithmetic[Scalar]):
    def widen(self, x: Scalar) -> Scalar:
        if x.dtype == FLOAT16:
            return x.made(x.library("widen_half"), FLOAT32)
        return x.made(f"bitcast<f32>({x} << 16u)", FLOAT32) if is_half(x.dtype) else x

    def narrow(self, x: Scalar, dtype: DType) -> Scalar:
        return round_to_half(x.to(FLOAT32), dtype) if is_half(dtype) else x.to(dtype)

    def function(self, name: str, x: Scalar, *others: Scalar) -> Scalar:
        """WGSL's built-in functions are too inaccurate, and need not respect NaN or infinity."""
        if name in _EXACT_FUNCTIONS:
            return x.apply(name)

        def define() -> str:
            k = Function(x.k.shader)
            parameters = [Scalar(k, letter, FLOAT32) for letter in "xy"[: 1 + len(others)]]
            k.add(f"return {FUNCTIONS[name](*parameters)};")
            listed = [f"{parameter}: f32" for parameter in parameters]
            return k.finish(f"fn {call(f'precise_{name}', listed)} -> f32")

        declared = x.k.shader.declare(f"precise_{name}", define)
        return x.made(call(declared, [operand.name for operand in (x, *others)]))

    def float_extreme(self, a: Scalar, b: Scalar, greater: bool) -> Scalar:
        return b.where(b.is_nan(), a.at_least(b) if greater else a.at_most(b))

    def wrapping_power(self, base: Scalar, exponent: Scalar, bits: int) -> Scalar:
        k = base.k
        result, square = Variable(base.like(1)), Variable(base)
        for bit in k.loop(bits):
            count = Scalar(k, k.integer(bit), UINT32).to(base.dtype)
            total, factor = result.get(), square.get()
            result.set((total * factor).where((exponent >> count & 1).differs(0), total))
            square.set(factor * factor)
        return result.get()


ARITHMETIC = ScalarArithmetic()


def rescale(node: Node, operands: Sequence[Scalar]) -> Scalar:
    op, facts = node.op, rescale_facts(node)
    assert isinstance(op, Rescale)
    low, high = (bound - op.zero_point for bound in op.range)
    if op.scheme != "float":
        centred = clamp(fixed_point(op.scheme, operands, facts.shifts_left), low, high)
        return (centred + op.zero_point).to(op.dtype)
    x = operands[0].to(FLOAT32) * operands[1]
    if facts.may_be_nan:
        x = x.like(0).where(x.is_nan(), x)
    if max(-low, high) <= _WHOLE:
        centred = x.made(f"i32(round(clamp({x}, {low}f, {high}f)))", INT32)
    else:
        centred = clamp(x.apply("round").to(INT64), low, high)
    return (centred + op.zero_point).to(op.dtype)
