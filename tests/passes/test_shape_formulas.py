"""`ShapeFormulas` gives what substituting gives."""

import pickle
import random

from ulna.ir.dims import broadcast, maximum, minimum, scale, substitute, symbol, symbols_of
from ulna.ir.sizes import ShapeFormulas

# A model's names must never be taken for code.
NAMES = ("n", "v0", "sizes", "1 / 0")
STEPS = (
    lambda a, b: a + b,
    lambda a, b: a - 3 * b,
    lambda a, b: a * b,
    lambda a, b: (a - 7) // 4,
    lambda a, b: (a - 7) % 5,
    lambda a, b: a // symbol("n"),
    lambda a, b: a % symbol("n"),
    lambda a, b: scale(maximum(a, 0), 3, 2),
    lambda a, b: broadcast(a, 1),
    minimum,
    maximum,
)


def test_random_formulas():
    rng = random.Random(0)
    for _ in range(100):
        dims = [*map(symbol, NAMES), 2]
        for _ in range(6):
            dims.append(rng.choice(STEPS)(rng.choice(dims), rng.choice(dims)))
        shapes = [tuple(dims), (), (dims[-1],)]
        formulas = ShapeFormulas(shapes)
        for _ in range(3):
            sizes = {each: rng.randrange(9) for each in sorted(symbols_of(dims), key=str)}
            expected = tuple(tuple(substitute(dim, sizes) for dim in shape) for shape in shapes)
            assert formulas(sizes) == expected
            formulas = pickle.loads(pickle.dumps(formulas))
