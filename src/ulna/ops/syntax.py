"""The function behind each of Python's operators on a `Value`, such as `a + b` and `x[1:]`."""

from collections.abc import Callable, Mapping
from functools import partial

from ulna.ir.nodes import Value
from ulna.ops.contraction import matmul
from ulna.ops.elementwise import BINARY, COMPARISONS, UNARY, binary, unary
from ulna.ops.movement import subscript

FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    **{name: partial(unary, name) for name in UNARY},
    **{name: partial(binary, name) for name in (*BINARY, *COMPARISONS)},
    "matmul": matmul,
    "subscript": subscript,
}
