"""Products of a few rows with a matrix that is an input, which is not packed."""

import numpy as np
import pytest

from tests.cpu.targets import AnyCpu, algorithms_for
from tests.support.backends import Case, check
from ulna.ir.dims import symbol
from ulna.ir.graph import Graph
from ulna.ir.types import FLOAT32, TensorType
from ulna.ops.contraction import MatMul
from ulna.ops.movement import move_axis


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("batches", "rows", "is_dynamic"), [(((), ()), 1, True), (((2, 1), (3,)), 3, False)]
)
def test_a_matrix_that_is_an_input_is_read_where_it_lies(batches, rows, is_dynamic, is_transposed):
    def shapes(depth, columns):
        matrix = (columns, depth) if is_transposed else (depth, columns)
        return (*batches[0], rows, depth), (*batches[1], *matrix), (columns,)

    def product(x, matrix, bias):
        return MatMul()(x, move_axis(matrix, -1, -2) if is_transposed else matrix, bias)

    sizes = [(77, 35), (16, 1), (5, 9), (0, 3)] if is_dynamic else [(77, 35)]
    declared = shapes(symbol("depth"), symbol("columns")) if is_dynamic else shapes(*sizes[0])
    graph = Graph.trace(product, [TensorType(shape, FLOAT32) for shape in declared])
    assert algorithms_for(graph, "avx2") == []
    rng = np.random.default_rng(0)
    runs = [[rng.integers(-9, 9, s).astype(np.float32) for s in shapes(*size)] for size in sizes]
    check(Case("product", graph, runs), AnyCpu)
