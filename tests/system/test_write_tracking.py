"""A tracker reports every write, however it is made, and on Linux little else."""

import ctypes
import gc
import mmap
import os
import re
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

from ulna.system.page_protection import Span, page_protection
from ulna.system.write_tracking import WriteTracker

PAGE, SIZE = mmap.PAGESIZE, 1 << 20
needs_tracking = pytest.mark.skipif(
    page_protection(os.getpid()) is None, reason="this system does not track writes"
)


def private_memory():
    return np.frombuffer(mmap.mmap(-1, SIZE, access=mmap.ACCESS_COPY), np.uint8)


def mapped(path, mode):
    np.ones(SIZE, np.uint8).tofile(path)
    return np.memmap(path, np.uint8, mode)


def quarters(array):
    start = array.ctypes.data
    return [Span(start + n * SIZE // 4, start + (n + 1) * SIZE // 4) for n in range(4)]


@pytest.mark.parametrize("seed", range(8))
def test_no_write_is_missed_while_other_trackers_come_and_go(seed):
    random, memory = np.random.default_rng(seed), np.zeros(4 * SIZE, np.uint8)
    watched = []
    for _ in range(200):
        action = random.choice(["start", "stop", "write", "ask"], p=[0.1, 0.05, 0.35, 0.5])
        if action == "start" or not watched:
            starts = random.integers(3 * SIZE, size=12)
            views = [memory[n : n + int(2 ** random.uniform(0, 19))] for n in starts]
            spans = [Span(x.ctypes.data, x.ctypes.data + x.size) for x in views]
            watched.append((WriteTracker(spans), views, [x.copy() for x in views]))
            continue
        tracker, views, copies = watched[chosen := random.integers(len(watched))]
        if action == "stop":
            watched.pop(chosen)[0].close()
        elif action == "write":
            view = views[random.integers(len(views))]
            view[random.choice([0, view.size // 2, -1])] ^= 1
        else:
            changed = {n for n, view in enumerate(views) if not np.array_equal(view, copies[n])}
            assert changed <= set(tracker.written())
            copies[:] = [x.copy() for x in views]


def in_a_thread(view):
    thread = threading.Thread(target=view.fill, args=(1,))
    thread.start()
    thread.join()


def by_the_kernel(view):
    with Path(sys.executable).open("rb", buffering=0) as file:
        assert file.readinto(view) == 1


@needs_tracking
@pytest.mark.parametrize("is_touched", [False, True])
@pytest.mark.parametrize("write", [lambda view: view.fill(1), in_a_thread, by_the_kernel])
def test_only_written_spans_are_reported(write, is_touched):
    memory = private_memory()
    if is_touched:
        memory.fill(0)
    tracker = WriteTracker(quarters(memory))
    assert (memory.sum(), tracker.written(), tracker.untracked) == (0, [], [])
    write(memory[SIZE // 2 - 1 : SIZE // 2])
    assert tracker.written() == tracker.written() == [1]
    write(memory[3 * SIZE // 4 :][:1])
    assert tracker.written() == [1, 3]
    tracker.close()
    assert tracker.written() == [0, 1, 2, 3]
    assert WriteTracker(quarters(memory)).written() == []


@needs_tracking
def test_every_other_page_can_be_reported():
    memory = private_memory()
    starts = range(memory.ctypes.data, memory.ctypes.data + SIZE - PAGE, PAGE)
    tracker = WriteTracker([Span(start, start + PAGE) for start in starts])
    memory[:: 2 * PAGE] = 1
    assert tracker.written() == [*range(0, len(starts), 2)]


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_memory_that_another_process_may_write_to_is_not_tracked(mode, tmp_path):
    memory = mapped(tmp_path / "file", mode)
    tracker = WriteTracker(quarters(memory))
    assert tracker.written() == tracker.untracked == [0, 1, 2, 3]


@needs_tracking
def test_a_private_mapping_ignores_writes_to_its_file_until_that_is_truncated(tmp_path):
    memory = mapped(tmp_path / "file", "c")
    tracker = WriteTracker(quarters(memory))
    with (tmp_path / "file").open("r+b") as file:
        file.write(bytes(SIZE))
    assert (memory.all(), tracker.written()) == (True, [])
    (tmp_path / "file").write_bytes(bytes(SIZE))
    assert (memory.any(), tracker.written()) == (False, [0, 1, 2, 3])


@needs_tracking
def test_a_forked_child_tracks_its_own_writes_and_leaves_its_parents_alone():
    memory = private_memory()
    tracker = WriteTracker(quarters(memory))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        reports = []
        try:
            reports.append(tracker.written())
            tracker = WriteTracker(quarters(memory))
            memory[0] = 1
            reports.append(tracker.written())
        finally:
            os._exit(reports != [[0, 1, 2, 3], [0]])
    assert os.waitpid(child, 0)[1] == 0
    memory[-1] = 1
    assert tracker.written() == [3]


@needs_tracking
def test_nothing_is_tracked_while_a_device_may_write_to_pinned_pages():
    memory, syscall, number = private_memory(), ctypes.CDLL(None).syscall, ctypes.c_long
    io_uring_setup, io_uring_register, register_buffers, unregister_buffers = 425, 427, 0, 1
    ring = syscall(number(io_uring_setup), number(1), ctypes.create_string_buffer(120))
    if ring < 0:
        pytest.skip("io_uring is not allowed")
    register = number(io_uring_register), number(ring)
    try:
        buffer = (ctypes.c_uint64 * 2)(memory.ctypes.data, PAGE)
        assert syscall(*register, number(register_buffers), buffer, number(1)) == 0
        assert WriteTracker(quarters(memory)).untracked == [0, 1, 2, 3]
    finally:
        syscall(*register, number(unregister_buffers), None, number(0))
        os.close(ring)


@needs_tracking
def test_a_collected_tracker_leaves_the_mapping_as_it_was():
    def registered_mappings():
        return len(re.findall(r"VmFlags:.* uw ", Path("/proc/self/smaps").read_text()))

    gc.collect()
    memory, before = private_memory(), registered_mappings()
    tracker = WriteTracker(quarters(memory))
    assert registered_mappings() == before + 1
    del tracker
    assert registered_mappings() == before
