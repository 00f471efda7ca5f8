"""One-operator files, beside LiteRT's reference kernels."""

from tests.support.tflite_checks import each, on_each_backend
from tests.tflite.cases import elementwise, indexing, layers, movement, recurrent, signals
from ulna.formats.tflite.operators import BUILTINS

FAMILIES = (elementwise, layers, movement, indexing, recurrent, signals)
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
