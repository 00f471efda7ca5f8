"""What generated code keeps in its arena, and what it never has to copy."""

import itertools

import numpy as np
import pytest

import ulna
from tests.passes.helpers import floats, noise
from tests.support.backends import expected
from tests.support.resources import model_path
from ulna.ir.dims import symbols_of
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.memory.plan import validate
from ulna.ops.movement import concat, reshape
from ulna.ops.rearrange import split, stack

ROWS, WIDTH = 16, 32
PART = ROWS * WIDTH * 4


def dense(x, outputs=WIDTH, seed=0):
    return x @ constant(noise(x.shape[-1], outputs).data + seed)


def two(x):
    return [dense(x), dense(x, seed=1)]


# Each case has GEMMs before and after a data-movement operator: how many, and the tensors between
# them.
MOVES = {
    "reshape": (lambda x: dense(reshape(dense(x), (8, 64))), 2, 1),
    "split rows": (lambda x: [dense(part) for part in split(dense(x), 2, 0)], 3, 1),
    "split channels": (lambda x: [dense(part) for part in split(dense(x, 64), 2, 1)], 3, 2),
    "concat rows": (lambda x: dense(concat(two(x), 0)), 3, 2),
    "concat channels": (lambda x: dense(concat(two(x), 1)), 3, 2),
    "stack first": (lambda x: dense(stack(two(x), 0)), 3, 2),
    "stack between": (lambda x: dense(stack(two(x), 1)), 3, 2),
    "concat into the output": (lambda x: concat(two(x), 1), 2, 0),
}


@pytest.mark.parametrize("name", MOVES)
def test_data_movement_has_no_kernel_and_no_memory_of_its_own(name):
    function, products, parts = MOVES[name]
    graph = Graph.trace(function, [floats(ROWS, WIDTH)])
    # With rewrites off, the data-movement operator itself reaches the backend.
    model = ulna.compile(graph, backends=["cpu"], threads=1, rewrite_limit=0)
    x = noise(ROWS, WIDTH).data
    for actual, wanted in zip(model.run(x).values(), expected(graph, [x]), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-3)
    kernels = model.profile(x, repeats=1)
    assert [kernel.multiply_adds > 0 for kernel in kernels] == [True] * products
    assert model.memory.arena == parts * PART


@pytest.mark.parametrize("file", ["mlperf_resnet8_int8.tflite", "minilm_l6_dynquant.onnx"])
def test_the_plan_of_generic_code_is_valid_at_any_size(file, cpu_plans):
    model = ulna.load(model_path(file), backends=["cpu"], cache_dir=False)
    for size in (1, 2):
        shapes = ([n if isinstance(n, int) else size for n in x.shape] for x in model.inputs)
        model.run(*map(np.zeros, shapes, (x.dtype for x in model.inputs)))
    generic = cpu_plans[-1]
    symbols = symbols_of([generic.size])
    assert symbols
    for sizes in itertools.product((1, 3, 64, 257), repeat=len(symbols)):
        validate(generic, dict(zip(symbols, sizes, strict=True)))
