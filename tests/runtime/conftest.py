import pytest

from tests.runtime.helpers import Spy


@pytest.fixture
def spy():
    """The backend "spy", with nothing recorded yet."""
    for record in (Spy.graphs, Spy.runs, Spy.arenas, Spy.closed):
        record.clear()
    return Spy
