import array
import mmap
import os
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest

import ulna
from tests.runtime.helpers import TINY, accumulator, floats, graph_of, noise, only
from tests.support.resources import model_path
from ulna.ir.dims import symbol

X = floats(6)


class Tensor:
    """Another library's tensor, which offers DLPack and nothing else."""

    def __init__(self, elements):
        self.__dlpack__, self.__dlpack_device__ = elements.__dlpack__, elements.__dlpack_device__


def doubler(shape=(6,), backend="spy"):
    return ulna.compile(graph_of(lambda x: {"y": x[::-1] * 2}, x=shape), backends=[backend])


def in_buffer(buffer):
    return buffer, np.frombuffer(buffer, np.float32)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (x := X.copy(), x),
        lambda: (Tensor(x := X.copy()), x),
        lambda: (memoryview(x := X.copy()), x),
        lambda: in_buffer(array.array("f", X)),
        lambda: in_buffer(bytearray(24)),
        lambda: in_buffer(mmap.mmap(-1, 24)),
    ],
)
def test_the_backend_works_in_the_callers_own_memory(make, spy):
    model, (given, x), (out, y) = doubler(), make(), make()
    x[:] = X
    _, result = (only(model.run(given, out=out)) for _ in range(2))
    assert spy.runs == [[x.ctypes.data, y.ctypes.data]] * 2
    assert (result.ctypes.data, model.copies) == (y.ctypes.data, 0)
    np.testing.assert_array_equal([x, y], [X, X[::-1] * 2])


@pytest.mark.linux
def test_shared_memory_and_a_file_descriptor():
    model = ulna.load(model_path(TINY))
    (x,), descriptor, shared = noise(model), os.memfd_create("in"), SharedMemory(None, True, 640)
    try:
        os.write(descriptor, bytes(64) + x.tobytes())
        given = ulna.map_memory(descriptor, (1, 640), "int8", offset=64)
        model.run(given, out=shared)
        assert bytes(shared.buf) == only(model.run(x)).tobytes()
        model.run(x, out=ulna.map_memory(descriptor, (1, 640), "int8"))
        assert os.pread(descriptor, 640, 0) == bytes(shared.buf)
        assert model.copies == 0
        with pytest.raises(ulna.InputError, match="at least 6400 bytes"):
            ulna.map_memory(descriptor, (10, 640), "int8")
    finally:
        os.close(descriptor)
        shared.close()
        shared.unlink()


def misaligned():
    return np.frombuffer(bytearray(25), np.float32, offset=1)


@pytest.mark.parametrize(
    "make", [misaligned, lambda: np.zeros(12, np.float32)[::2], lambda: np.zeros(6, "f")[::-1]]
)
def test_strided_or_misaligned_memory_is_copied(make):
    model, x, y = doubler(), make(), make()
    model.run(X)
    x[:] = X
    np.testing.assert_array_equal(only(model.run(x)), X[::-1] * 2)
    assert only(model.run(X, out={"y": y})) is y
    np.testing.assert_array_equal(y, X[::-1] * 2)
    assert model.copies == 2


def test_another_byte_order_and_read_only_inputs():
    model = doubler()
    for x in (X, X.astype(">f4"), X.tobytes(), np.frombuffer(X.tobytes(), np.float32)):
        np.testing.assert_array_equal(only(model.run(x)), X[::-1] * 2)
    assert model.copies == 1


def test_an_output_may_be_written_over_an_input():
    model, x = doubler((1000,), "cpu"), floats(1000)
    for _ in range(2):
        expected = x[::-1] * 2
        model.run(x, out=x)
        np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (floats(5), r"out\['y'\] must be float32\[6\], but got float32\[5\]"),
        (np.zeros(6), "but got float64"),
        (bytes(24), "can be written to"),
        ({"y": X.tolist()}, "must be"),
        ({"y": list(X)}, "can be written to"),
        ({"z": floats(6)}, r"expected names from \['y'\], but got \['z'\]"),
        ([floats(6), floats(6)], "expected 1 arrays, but got 2"),
    ],
)
def test_a_wrong_out_is_refused_and_leaves_the_state(out, message):
    model = ulna.compile(accumulator((6,)), backends=["spy"])
    for runs in (1, 2):
        with pytest.raises(ulna.InputError, match=message):
            model.run(X, out=out)
        np.testing.assert_array_equal(only(model.run(X, out=floats(6))), runs * X)


def test_outputs_may_not_overlap_but_some_may_be_left_out():
    model = ulna.compile(graph_of(lambda x: {"a": x + 1, "b": x + 2}, x=(6,)), backends=["spy"])
    room = floats(12)
    model.run(X)
    with pytest.raises(ulna.InputError, match="overlaps"):
        model.run(X, out=[room[:6], room[5:11]])
    outputs = model.run(X, out={"b": room[6:]})
    np.testing.assert_array_equal([outputs["a"], room[6:]], [X + 1, X + 2])


def test_bare_bytes_cannot_tell_a_dynamic_shape():
    with pytest.raises(ulna.InputError, match="map_memory"):
        doubler((symbol("n"),)).run(bytes(24))


@pytest.mark.parametrize("layout", ["apart", "strided", "overlapping"])
def test_a_bound_call_runs_on_what_its_arrays_hold_now(layout):
    graph = ulna.Graph.trace(lambda x: x[::-1] + x, [ulna.TensorType((40,), np.dtype("float32"))])
    model, memory = ulna.compile(graph), np.zeros(80, np.float32)
    x = memory[::2] if layout == "strided" else memory[:40]
    y = x if layout == "overlapping" else np.zeros(40, np.float32)
    call = model.bind(x, out=[y])
    for turn in range(4):
        x[:] = np.arange(40) * turn
        call()
        assert y.tolist() == [39 * turn] * 40
    model.close()
    with pytest.raises(ulna.InputError, match="closed"):
        call()


def test_a_bound_call_whose_code_is_chosen_as_it_runs():
    type = ulna.TensorType((symbol("rows"), symbol("columns")), np.dtype("float32"))
    x, y = np.zeros((2, 2, 3), np.float32)
    call = ulna.compile(ulna.Graph.trace(lambda x: x + x, [type])).bind(x, out=[y])
    for turn in range(6):
        x[:] = turn
        call()
        assert (y == 2 * turn).all()
