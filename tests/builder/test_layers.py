"""Every layer against NumPy, on every backend."""

import pytest

from tests.builder.cases import CASES
from tests.support.backends import BACKENDS, run


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_layer_matches_numpy(case, backend):
    case.check(run(case.graph(), case.arrays, backend))
