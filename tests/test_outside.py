"""The tests that use outside files and programs are found, whether or not they say so."""

import pytest

from tests.support.resources import ROOT

TESTS = """
import subprocess, sys
import pytest
from tests.support.resources import SHARED, sample_path

def test_asks():
    sample_path("photo.png")

def test_forgets_a_file():
    (SHARED / "samples" / "photo.png").read_bytes()

def test_forgets_a_program():
    subprocess.run(["true"], check=True)

def test_hands_a_file_to_python():
    subprocess.run([sys.executable, SHARED / "samples" / "photo.png"], check=True)

def test_needs_nothing():
    subprocess.run([sys.executable, "-c", ""], check=True)

@pytest.mark.parametrize("number", range(9))
def test_many(number):
    sample_path("photo.png")
"""


@pytest.fixture
def run(pytester, monkeypatch):
    pytester.makepyfile(test_some=TESTS)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("ULNA_SHARED", str(pytester.path / "shared"))
    monkeypatch.setenv("ULNA_OUTSIDE_LOG", str(pytester.path / "log"))
    monkeypatch.delenv("CI", raising=False)
    return lambda *options: pytester.runpytest_subprocess("-p", "tests.support.outside", *options)


def test_logged_tests_are_run_again_without_their_files(run, pytester):
    photo = pytester.path / "shared" / "samples" / "photo.png"
    photo.parent.mkdir(parents=True)
    photo.touch()
    run().assert_outcomes(passed=14)
    photo.unlink()
    run("--only-logged=log").assert_outcomes(passed=1, failed=2, skipped=4, deselected=7)


def test_in_ci_a_missing_file_is_a_failure(run, monkeypatch):
    monkeypatch.setenv("CI", "true")
    run("-k", "asks").assert_outcomes(failed=1, deselected=13)
