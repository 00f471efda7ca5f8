"""The operators, one file for each family."""

from functools import partial

from ulna.ir.nodes import Value
from ulna.ops.contraction import matmul
from ulna.ops.elementwise import BINARY, COMPARISONS, UNARY, binary, unary
from ulna.ops.movement import subscript

Value.syntax.update({name: partial(unary, name) for name in UNARY})
Value.syntax.update({name: partial(binary, name) for name in (*BINARY, *COMPARISONS)})
Value.syntax.update(matmul=matmul, subscript=subscript)
