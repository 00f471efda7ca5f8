"""The operator suite: cases for `tests.support.backends.check`, by family.

Each family is a function of a seed, so that it can be drawn afresh for a longer search.
"""

from tests.operators.cases import contraction, control, elementwise, indexing, movement, reduction

FAMILIES = {
    family.__name__: family
    for module in (elementwise, movement, indexing, reduction, contraction, control)
    for family in module.FAMILIES
}


def all_cases(seed=0):
    return [case for family in FAMILIES.values() for case in family(seed)]
