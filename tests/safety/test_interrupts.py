"""Signals during a run. A timer's signal stands for Ctrl-C, and has the same handler."""

import signal
from contextlib import contextmanager

import numpy as np
import pytest

import ulna
from tests.safety.confinement import in_a_child
from tests.support.onnx_text import load, parsed

COUNTING = """
main (int64 most, float[2] x) => (float[2] y) <bool start = {1}, float one = {1}> {
    y = Loop (most, start, x) <body = b (int64 i, bool going, float[2] v) => (bool more, float[2] w)
        { w = Add(v, one)  more = Identity(going) }>
}"""
FOR_EVER, ZEROS = np.array(2**62), np.zeros(2, np.float32)


@contextmanager
def signalled(handler):
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.mark.parametrize("threads", [1, 2])
@in_a_child
def test_ctrl_c_stops_an_endless_loop_and_the_model_goes_on(threads):
    model = load(parsed(COUNTING), threads=threads)
    for _ in range(2):
        assert model.run(np.array(3), ZEROS)["y"].tolist() == [3, 3]
        with pytest.raises(KeyboardInterrupt), signalled(signal.default_int_handler):
            model.run(FOR_EVER, ZEROS)


@in_a_child
def test_a_handler_that_returns_lets_the_run_go_on():
    model, calls = load(parsed(COUNTING)), []
    model.run(np.array(1), ZEROS)

    def handler(number, frame):
        calls.append(model.run(np.array(len(calls)), ZEROS)["y"][0])
        if len(calls) == 3:
            raise TimeoutError

    with pytest.raises(TimeoutError), signalled(handler):
        model.run(FOR_EVER, ZEROS)
    assert calls == [0, 1, 2]


@pytest.mark.parametrize("rows", [2048, "n"])
@in_a_child
def test_ctrl_c_stops_a_long_run_that_has_no_loop(rows):
    """The whole run would take far longer than the child is given."""
    b = ulna.Builder()
    x = weights = b.input("x", [rows, rows])
    for _ in range(400):
        x = x @ weights
    model = ulna.compile(b.build(x), backends=["cpu"], threads=1, cache_dir=False)
    for size in (2, 3) if rows == "n" else ():
        model.run(np.zeros((size, size), np.float32))
    with pytest.raises(KeyboardInterrupt), signalled(signal.default_int_handler):
        model.run(np.zeros((2048, 2048), np.float32))
