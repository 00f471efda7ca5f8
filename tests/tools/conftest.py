import pytest

from tests.support.command import run_command
from tests.support.resources import ROOT


@pytest.fixture(autouse=True)
def scratch(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))
    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "command-cache"))


@pytest.fixture
def ulna_command(capsys):
    """RunPlan `ulna ARGUMENTS`, which must exit with `status`."""
    return lambda *arguments, status=0: run_command(capsys, arguments, status)
