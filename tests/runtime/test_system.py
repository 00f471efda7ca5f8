import os

import pytest

from ulna import system
from ulna.runtime.settings import Settings
from ulna.system import linux

V2, V1 = "0::/a/b", "5:cpuset:/other\n4:memory:/a/b\n3:cpu,cpuacct:/a/b\n0::/"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def create(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(linux, "_MOUNTS", str(tmp_path))
    monkeypatch.setattr(linux, "_MEMBERSHIP", f"{tmp_path}/membership")
    return create


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 8),
        (V2, {"cpu.max": "max 100000", "a/b/cpu.max": "max 100000"}, 8),
        (V2, {"a/cpu.max": "250000 100000", "a/b/cpu.max": "600000 100000"}, 3),
        (V1, quota("cpu", -1), 8),
        (V1, quota("cpu", -1) | quota("cpu/a/b", 200_000), 2),
        (V1, quota("cpu/a", 300_000) | quota("cpu/a/b", -1) | quota("cpu/other", 100_000), 3),
        # A container whose mount is its own cgroup, and one whose mount is that cgroup's parent.
        (V1, quota("cpu", 50_000), 1),
        (V1, quota("cpu", 600_000) | quota("cpu/b", 200_000), 2),
    ],
)
def test_threads_are_at_most_the_affinity_and_the_quota(
    cgroups, monkeypatch, membership, files, cores
):
    cgroups(membership, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert Settings.parse({}).options.threads == cores
    assert Settings.parse({"threads": 4}).options.threads == min(cores, 4)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (V2, {"a/b/memory.max": "max"}, None),
        (V2, {"a/b/memory.max": 5000}, 5000),
        (V2, {"a/memory.max": 4000, "a/b/memory.max": "max"}, 4000),
        ("0::/", {"memory.max": 3000}, 3000),
        (V1, {"memory/a/b/memory.limit_in_bytes": 2**63 - 4096}, None),
        (V1, {"memory/a/memory.limit_in_bytes": 20, "memory/a/b/memory.limit_in_bytes": 70}, 20),
    ],
)
def test_memory_is_the_least_limit_of_any_ancestor(cgroups, membership, files, expected):
    cgroups(membership, files)
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert system.usable_memory() == (expected or physical)
