"""With only sixteen registers, the inner loops still keep their sums in them."""

import re

import numpy as np
import pytest

from ulna.backends.cpu.generate import generate_code
from ulna.backends.cpu.isa.registry import instruction_set
from ulna.backends.cpu.machine import Machine
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import FLOAT32, TensorType
from ulna.ops.elementwise import unary

EPILOGUES = {
    "tanh": lambda x: unary("tanh", x),
    "gelu": lambda x: x * 0.5 * (unary("erf", x * 0.7) + 1),
}


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_a_long_epilogue_spills_nothing_among_the_products(epilogue):
    weights = constant(np.ones((192, 384)), FLOAT32)
    rows = TensorType((240, 192), FLOAT32)
    graph = Graph.trace(lambda x: EPILOGUES[epilogue](x @ weights), [rows])
    assembly = generate_code(graph, Machine(instruction_set("avx2", "x86_64"))).module.assembly()
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1\n", assembly, re.MULTILINE)
    products = [body for _, body in loops if "vfmadd231" in body and "vfmadd213" not in body]
    assert products and not any("%rsp" in body for body in products)
