"""One-operator files, compared with LiteRT's reference kernels."""

import numpy as np

from tests.support.tflite_checks import each, load, numbers, on_each_backend, x, y
from tests.support.tflite_files import one_operator, options
from tests.tflite.cases import (
    elementwise,
    indexing,
    layers,
    movement,
    recurrent,
    signals,
    stablehlo,
)
from ulna.formats.tflite.operators import BUILTINS

FAMILIES = (elementwise, layers, movement, indexing, recurrent, signals, stablehlo)
CASES = [case for family in FAMILIES for case in family.CASES]
# Each of these needs more than one operator, or has no one right answer; other files test them.
NOT_ALONE = {
    *("IF", "WHILE", "STABLEHLO_COMPOSITE", "CALL_ONCE", "DENSIFY", "MULTINOMIAL"),
    *("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"),
}


@on_each_backend
@each(CASES)
def test_an_operator_matches_litert(case, backend):
    case.check(backend)


def test_every_builtin_has_a_case():
    assert BUILTINS.keys() - {case.name.partition("-")[0] for case in CASES} == NOT_ALONE


@on_each_backend
def test_fake_quant_in_a_narrow_range_is_symmetric(backend):
    """LiteRT refuses this option. Four bits in a narrow range give the codes -7 to 7."""
    table = options("FakeQuant", min=-1.4, max=1.4, num_bits=4, narrow_range=True)
    reals = numbers([200])
    (actual,) = (
        load(one_operator("FAKE_QUANT", [x(200)], [y()], table), backend).run(reals).values()
    )
    np.testing.assert_allclose(actual, np.rint(reals / 0.2).clip(-7, 7) * 0.2, atol=1e-6)
