"""A seeded sample of the long run, and proof that the run would see a fault."""

import collections
import ctypes

import numpy as np
import pytest

from tests.cpu.remote import beside_guard_page
from tests.safety.confinement import confined
from tests.safety.mutate import case, prepare_seeds
from tests.safety.trial import SOUND, outcomes


@pytest.mark.slow
def test_a_mutated_model_runs_or_is_refused():
    prepare_seeds(500)
    found = dict(outcomes(case, range(500)))
    assert {n: outcome for n, outcome in found.items() if outcome.kind not in SOUND} == {}
    counts = collections.Counter(outcome.kind for outcome in found.values())
    assert min(counts["ran"], counts["refused"]) > 125


@pytest.mark.parametrize(("at_start", "outside"), [(True, -1), (False, 10)])
def test_a_read_one_byte_outside_is_seen(at_start, outside):
    def read(offset, announce):
        array = beside_guard_page(np.full(10, 7, np.uint8), at_start)
        return ctypes.string_at(array.ctypes.data + offset, 1)[0]

    answers = confined(read, [0, outside, 9], 5, lambda signal, stage: signal)
    assert list(answers) == [7, "SIGSEGV", 7]
