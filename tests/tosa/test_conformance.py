"""A seeded sample of Arm's conformance cases. `python -m tests.tosa.conformance` runs them all."""

import json

import pytest

from tests.tosa.conformance import NAMES, cases_in, generate_small, outcome

# The generator takes long over the invalid cases of the others.
WITH_INVALID = ["abs", "add", "clamp", "matmul"]


@pytest.mark.parametrize("half", range(2))
@pytest.mark.slow
def test_valid_cases_pass(half, tmp_path):
    operators = [name for name in NAMES[half::2] if "fft" not in name]
    generate_small(operators, "positive", tmp_path)
    cases = [case for folder in sorted(tmp_path.iterdir()) for case in cases_in(folder, 1)]
    covered = {json.loads(case.read_text())["test_details"]["operator"].lower() for case in cases}
    assert covered == set(operators)
    assert {case.parent.name: found for case in cases if (found := outcome(case)) != "passed"} == {}


def test_invalid_cases_are_refused(tmp_path):
    generate_small(WITH_INVALID, "negative", tmp_path)
    cases = cases_in(tmp_path)
    assert len(cases) > 50
    assert {
        case.parent.name: found for case in cases if (found := outcome(case)) != "refused"
    } == {}
