import pytest

from tests.tosa import arm


@pytest.fixture
def worker_python(monkeypatch):
    monkeypatch.setenv("ULNA_TOSA_PYTHON", str(arm.python()))
