"""Branches and loops."""

import dataclasses

import numpy as np

from tests.operators.cases.common import N, on_noise, sums
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import INT32
from ulna.ops.control import If, Scan, While
from ulna.ops.elementwise import unary
from ulna.ops.reduction import reduce


def _body(function, *operands):
    return Graph.trace(function, [value.type for value in operands])


def _results(op, *operands):
    return {str(n): value for n, value in enumerate(op.apply(operands).outputs)}


def _with_first(case, *firsts):
    """`case` with each of its runs made once for each value of its first argument."""
    runs = [[np.array(first, run[0].dtype), *run[1:]] for first in firsts for run in case.runs]
    return dataclasses.replace(case, runs=runs)


def branches(seed):
    def choose(flag, a, b):
        # One branch gives its arguments back, and the other gives one value twice.
        swap, double = _body(lambda a, b: (b, a), a, b), _body(lambda a, b: (a + b,) * 2, a, b)
        return _results(If(swap, double), flag, a, b)

    rng = np.random.default_rng(seed)
    for size, sizes in ((19, []), (N, [(3,), (0,), (40,)])):
        types = [((), "bool"), ((size,), "int32"), ((size,), "int32")]
        yield _with_first(on_noise(rng, f"if on {size}", choose, types, sizes), True, False)


def loops(seed):
    def step(count, a, b, same):
        # `a` is read after its next value is made, and backwards, so it cannot be done in place.
        return count - 1, b, a[::-1] + b * same

    def fibonacci(count, a, b):
        operands = count, a, b, constant(3, INT32)
        going = _body(lambda count, *rest: count > 0, *operands)
        return _results(While(going, _body(step, *operands)), *operands)

    def nested(count, a, b):
        def outer(carried, row):
            odd = (reduce("add", row, keep=False) & 1) > 0
            loop = _body(lambda x: fibonacci(constant(2, INT32), x, x)["2"], carried)
            return If(loop, _body(lambda x: x + 1, carried))(odd, carried)

        return _results(Scan(_body(outer, a, b[:1]), b.shape[0], 1, 1), a + count, b[:, None])

    rng = np.random.default_rng(seed)
    for function in (fibonacci, nested):
        for size, sizes in ((19, []), (N, [(3,), (33,)])):
            types = [((), "int32"), ((size,), "int32"), ((size,), "int32")]
            case = on_noise(rng, f"{function.__name__} on {size}", function, types, sizes)
            yield _with_first(case, 0, 1, 6)


def scans(seed):
    rng = np.random.default_rng(seed)
    weights = constant(rng.normal(0, 0.2, (17, 17)), "float32")

    def step(state, x, weights):
        new = unary("tanh", state @ weights + x)
        return new, new, state

    def recur(state, xs):
        body = _body(step, state, state, weights)
        return _results(Scan(body, xs.shape[0], 1, 1), state, xs, weights)

    for length, sizes in ((5, []), (N, [(4,), (0,), (1,)])):
        types = [((2, 17), "float32"), ((length, 2, 17), "float32")]
        yield on_noise(rng, f"scan of {length}", recur, types, sizes, **sums("float32"))


FAMILIES = (branches, loops, scans)
