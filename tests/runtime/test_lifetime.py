"""State, threads, processes and memory, over the life of a model."""

import gc
import mmap
import pickle
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ulna
from tests.runtime.helpers import RESNET, TINY, accumulator, floats, graph_of, noise, only, python
from tests.support.resources import model_path
from ulna.ir.dims import symbol
from ulna.ir.types import INT32
from ulna.ops.indexing import take

ONES = np.ones(3, np.float32)


def test_state_is_kept_until_reset_and_a_clone_has_its_own():
    model = ulna.compile(accumulator())
    outputs = [only(model.run(ONES)) for _ in range(4)]
    assert [y[0] for y in outputs] == [1, 2, 3, 4]
    clone = model.clone()
    assert (only(clone.run(ONES))[0], only(model.run([1, 1, 1]))[0]) == (1, 5)
    assert (only(model.run(ONES))[0], model.state["total"][0]) == (6, 6)
    model.reset()
    assert (only(model.run(ONES))[0], only(clone.run(ONES))[0]) == (1, 2)
    assert model.compilations == 1


def test_calls_on_a_stateful_model_take_turns():
    model = ulna.compile(accumulator())
    with ThreadPoolExecutor(8) as pool:
        totals = list(pool.map(lambda _: only(model.run(ONES))[0], range(2000)))
    assert sorted(totals) == list(range(1, 2001))


def test_many_threads_run_one_model_at_many_sizes():
    model = ulna.load(model_path(TINY), threads=2)
    x = np.concatenate([noise(model, seed)[0] for seed in range(6)])
    expected = np.concatenate([only(model.run(row[None])) for row in x])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: only(model.run(x[n % 6 :])), range(600)))
    assert all(np.array_equal(y, expected[n % 6 :]) for n, y in enumerate(results))


def test_a_status_becomes_the_workloads_error_and_the_model_goes_on():
    graph = graph_of(lambda x: {"y": take(x, x, 0)}, INT32, x=(2,))
    model, good = ulna.compile(graph, backends=["spy"]), np.array([1, 0], np.int32)
    for _ in range(2):
        with pytest.raises(ulna.InputError, match="status 7"):
            model.run(good + 1)
        assert only(model.run(good)).tolist() == [0, 1]


def test_a_pickle_carries_the_model_and_its_state_to_another_process(tmp_path):
    copy = shutil.copyfile(model_path(RESNET), tmp_path / RESNET)
    model, stateful = ulna.load(copy), ulna.compile(accumulator())
    stateful.run(ONES)
    inputs = noise(model)
    (tmp_path / "models").write_bytes(pickle.dumps((model, stateful, inputs)))
    (tmp_path / RESNET).unlink()
    code = """
import pickle, sys
model, stateful, inputs = pickle.load(open(sys.argv[1], "rb"))
print(model.run(*inputs)["Identity"].tolist(), stateful.run([1, 2, 3])["y"].tolist())
"""
    expected = only(model.run(*inputs)).tolist()
    assert python(code, tmp_path / "models") == f"{expected} [2.0, 3.0, 4.0]"


def test_a_deep_graph_is_pickled():
    def deep(x):
        for _ in range(1500):
            x = -(x + 1)
        return {"y": x}

    graph = pickle.loads(pickle.dumps(graph_of(deep, x=(1,))))
    assert only(ulna.compile(graph, backends=["reference"], rewrite_limit=0).run([5])) == 5


_FORK = """
import os, sys, threading, numpy as np, ulna
from tests.runtime.helpers import *
from ulna.ops.host import Python

model = ulna.load(sys.argv[1], threads=2)
inputs = noise(model)
expected = only(model.run(*inputs))
inside, parent = threading.Event(), os.getpid()

def wait_in_parent(host, x):
    inside.set()
    return [x] if os.getpid() != parent else threading.Event().wait()

graph = accumulator()
y = Python(wait_in_parent, (graph.outputs["y"].type,))(graph.outputs["y"])
busy = ulna.compile(Graph(graph.inputs, {"y": y}, graph.states))
threading.Thread(target=busy.run, args=([1, 1, 1],), daemon=True).start()
inside.wait()
if os.fork() == 0:
    print(np.array_equal(only(model.run(*inputs)), expected), only(busy.run([1, 2, 3])), flush=True)
    os._exit(0)
print(os.wait()[1], np.array_equal(only(model.run(*inputs)), expected))
"""


@pytest.mark.linux
def test_a_forked_child_runs_even_a_model_that_another_thread_was_running():
    assert python(_FORK, model_path(RESNET)).splitlines() == ["True [1. 2. 3.]", "0 True"]


def test_workloads_are_closed_with_the_last_clone_and_need_no_collector(spy):
    graph = graph_of(lambda x: {"y": x * x + x}, x=(symbol("n"),))
    gc.collect()
    gc.disable()
    try:
        spy.closed.clear()
        with ulna.compile(graph, backends=["spy"]) as model:
            clone = model.clone()
            model.prepare({"x": (1,)})
            for size in (1, 2, 1):
                model.run(floats(size))
        with pytest.raises(ulna.InputError, match="closed"):
            model.run(floats(1))
        assert only(clone.run([2])) == 6
        assert not spy.closed
        del clone
        assert len(spy.closed) == 2
    finally:
        gc.enable()


@pytest.mark.linux
def test_loads_and_closes_leave_no_threads_files_or_mappings():
    def usage():
        gc.collect()
        mappings = Path("/proc/self/maps").read_text().count("\n")
        return [len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd")], mappings

    def use():
        with ulna.load(model_path(RESNET), threads=2) as model:
            model.run(*noise(model))

    use()
    before = usage()
    for _ in range(40):
        use()
    after = usage()
    assert after[0] == before[0]
    assert after[1] < before[1] + 20


def test_the_files_graph_is_not_kept(monkeypatch):
    from ulna.ir.importer import Importer

    graphs, read = [], Importer.build

    def reading(*arguments):
        graph = read(*arguments)
        graphs.extend(weakref.ref(v) for v in graph.readers if v.data is not None)
        return graph

    monkeypatch.setattr(Importer, "build", reading)
    model = ulna.load(model_path(RESNET), backends=["cpu"], cache_dir=False)
    for batch in (1, 2):
        assert only(model.run(floats(batch, 32, 32, 3))).shape == (batch, 10)
        gc.collect()
        assert graphs
        assert not any(reference() for reference in graphs)
        graphs.clear()


@pytest.mark.linux
def test_a_model_outlives_its_file_and_notices_a_change(tmp_path):
    deleted, changed = (shutil.copy(model_path(RESNET), tmp_path / name) for name in "ab")
    first, second = (ulna.load(path, backends=["reference"]) for path in (deleted, changed))
    deleted.unlink()
    changed.write_bytes(model_path(TINY).read_bytes())
    assert only(first.run(floats(2, 32, 32, 3))).shape == (2, 10)
    assert only(second.run(floats(1, 32, 32, 3))).shape == (1, 10)
    with pytest.raises(ulna.InputError, match="has changed since it was loaded"):
        second.run(floats(2, 32, 32, 3))


class Pages:
    def __init__(self):
        self.live = []

    def allocate(self, size, alignment):
        self.live.append(mmap.mmap(-1, size))
        return self.live[-1]

    def free(self, buffer):
        self.live.remove(buffer)


def test_working_memory_comes_from_the_callers_allocator_and_can_be_released():
    pages = Pages()
    model = ulna.load(model_path(RESNET), allocator=pages)
    inputs = noise(model)
    assert not pages.live
    expected = only(model.run(*inputs))
    assert [len(buffer) for buffer in pages.live] == [model.memory.arena]
    assert any(pages.live[0][:])
    model.release_memory()
    assert not pages.live
    model.acquire_memory()
    (acquired,) = pages.live
    np.testing.assert_array_equal(only(model.run(*inputs)), expected)
    assert pages.live == [acquired]
    model.close()
    assert not pages.live


def test_sizes_and_clones_share_one_arena_that_grows(spy):
    pages = Pages()
    graph = graph_of(lambda x: {"y": -x}, x=(symbol("n"),))
    model = ulna.compile(graph, backends=["spy"], allocator=pages)
    for size in (10, 1000, 10, 500):
        model.clone().run(floats(size))
    assert [len(buffer) for buffer in pages.live] == [16000]
    assert len(set(spy.arenas[1:])) == 1


def test_misaligned_memory_from_an_allocator_is_refused():
    pages = Pages()
    pages.allocate = lambda size, alignment: memoryview(mmap.mmap(-1, size + 8))[8:]
    pages.free = lambda buffer: None
    with pytest.raises(ulna.InputError, match="aligned to 64"):
        ulna.compile(accumulator(), backends=["spy"], allocator=pages).run(ONES)
