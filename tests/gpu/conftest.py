import pytest

from tests.support.gpu import require_gpu


@pytest.fixture(autouse=True)
def _adapter():
    require_gpu()
