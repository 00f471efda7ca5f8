"""PyTorch's OpenMP workers do not spin on the cores while Ulna runs."""

import os
import sys
import time

import pytest
import torch
from torch.testing import assert_close

from tests.pytorch.compiling import compiled
from tests.pytorch.settings import inference  # noqa: F401
from ulna.pytorch import threads


def thread_ids():
    return set(os.listdir("/proc/self/task"))  # noqa: PTH208


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.skipif(sys.platform != "linux", reason="it lists threads in /proc")
@pytest.mark.usefixtures("two_threads")
def test_openmp_workers_end_before_a_long_run_and_start_again_for_pytorch(monkeypatch):
    monkeypatch.setattr(threads, "_SECONDS_WORTH_DISMISSING", 0)
    fast, small, large = compiled(lambda x: x + 1), torch.ones(3), torch.ones(1 << 20)
    for _ in range(2):
        fast(small)
    for _ in range(2):
        before = thread_ids()
        assert large.add(1).sum() == 2 << 20
        workers = thread_ids() - before
        assert workers
        assert_close(fast(small), small + 1)
        # A thread stays listed for a moment after it is told to end.
        deadline = time.monotonic() + 10
        while workers & thread_ids() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not workers & thread_ids()
    assert torch.get_num_threads() == 2
