"""`ulna selftest` passes here, and reports each way in which generated code can go wrong."""

import pytest

import ulna
from tests.support.command import run_command
from ulna.tools import selftest
from ulna.tools.selftest import samples

# It skips the checks that the test leaves alone.
_CHILD = """
import ctypes, faulthandler, sys, time
from ulna.tools.selftest import child
checks = child.checks
def sabotaged(isa):
    return {"system": checks(isa)["system"], "loop": sabotage, "CPU": checks(isa)["CPU"]}
def sabotage():
    %s
child.checks = sabotaged
child.main(*sys.argv[1:])
"""
_WRONG = (
    "run = child.Model.run; child.Model.run = lambda model, *x: "
    "{k: v + (model.placement[0].backend == 'cpu') for k, v in run(model, *x).items()}; "
    "return checks(None)['loop']()"
)


@pytest.mark.slow
def test_every_check_passes(capsys):
    report = run_command(capsys, ["selftest", "--json"], 0).json
    names = {check["name"] for check in report["checks"] if check["passed"]}
    assert names >= {"CPU", "instruction set", "peaks", "threads", "cache", *samples.SAMPLES}


@pytest.mark.slow
def test_the_samples_need_every_kind_of_kernel(monkeypatch):
    from ulna.backends.cpu.kernel import Job

    names, build = set(), Job.build
    monkeypatch.setattr(Job, "build", lambda job, x: names.add(job.name) or build(job, x))
    for sample in samples.SAMPLES.values():
        ulna.compile(sample(), backends=["cpu"])
    kinds = {name.split()[0] for name in names}
    assert kinds >= {"Attention", "Border", "Chain", "Conv", "Cumulative", "Loop", "MatMul"}
    assert kinds >= {"NonMaxSuppression", "Scatter", "Sort"}


@pytest.mark.parametrize(
    ("sabotage", "reported"),
    [("faulthandler._sigsegv()", "the process ended"), (_WRONG, "relative error")],
    ids=["crash", "wrong"],
)
def test_a_failure_is_reported_and_the_other_checks_go_on(sabotage, reported, capsys, monkeypatch):
    monkeypatch.setattr(selftest, "_CHILD", ("-c", _CHILD % sabotage))
    first, failed, last, summary = run_command(capsys, ["selftest"], 1).out.splitlines()
    assert [line.split()[:2] for line in (first, failed, last)] == [
        ["ok", "system"],
        ["FAILED", "loop"],
        ["ok", "CPU"],
    ]
    assert (reported in failed, summary) == (True, "1 of 3 checks failed.")


def test_a_hang_is_reported(monkeypatch):
    monkeypatch.setattr(selftest, "_CHILD", ("-c", "import time; time.sleep(100)"))
    monkeypatch.setattr(selftest, "_TIMEOUT_SECONDS", 0.2)
    ((_, passed, detail),) = selftest.run_checks()
    assert (passed, "not finished" in detail) == (False, True)
