"""What this process may use: cores and memory within its cgroups' limits, and an interpreter."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ulna.files import system_text

_MOUNTS = "/sys/fs/cgroup"
_MEMBERSHIP = "/proc/self/cgroup"


def python_interpreter() -> str | None:
    """A Python like this one to start as a child process, if there is any."""
    if getattr(sys, "frozen", False):
        return None
    # In an application that embeds Python, such as uWSGI, `sys.executable` is the application.
    if Path(sys.executable or "").name.startswith("python"):
        return sys.executable
    installed = Path(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    return str(installed) if installed.is_file() else None


def usable_cores() -> int:
    """The cores in this process's affinity mask, or fewer if a CPU quota cannot keep them busy."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    for limit in _limits("cpu", v1=("cpu.cfs_quota_us", "cpu.cfs_period_us"), v2=("cpu.max",)):
        # Where there is no quota, the file is missing or holds "max" or -1.
        with suppress(ValueError):
            quota, period = map(int, limit.split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory() -> int:
    """The bytes of physical memory, or the limit of a container or systemd unit if that is less."""
    if not hasattr(os, "sysconf"):
        return sys.maxsize
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = _limits("memory", v1=("memory.limit_in_bytes",), v2=("memory.max",))
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])


def memory_headroom() -> float:
    """The bytes that this process may yet allocate before it meets one of its resource limits."""
    if sys.platform != "linux":
        return float("inf")
    import resource

    left = [float("inf")]
    for limit, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (allowed := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            pages = system_text("/proc/self/statm").split()
            left.append(allowed - (int(pages[field]) * os.sysconf("SC_PAGE_SIZE") if pages else 0))
    return min(left)


def _limits(controller: str, v1: tuple[str, ...], v2: tuple[str, ...]) -> Iterator[str]:
    """The text of a controller's files, for this process's cgroup and for each of its ancestors."""
    entries = (line.split(":", 2) for line in system_text(_MEMBERSHIP).splitlines())
    # The entry for cgroup v2 lists no controller.
    groups = {name: entry[2] for entry in entries if entry[2:] for name in entry[1].split(",")}
    if controller in groups:
        folders, files = _ancestry(f"{_MOUNTS}/{controller}", groups[controller]), v1
    else:
        folders, files = _ancestry(_MOUNTS, groups.get("", "")), v2
    for folder in folders:
        yield " ".join(system_text(f"{folder}/{file}") for file in files)


def _ancestry(mount: str, group: str) -> list[str]:
    """The folders from `mount` down to that of `group`."""
    names = [name for name in group.split("/") if name]
    # A container mounts only its own part of the hierarchy, while `group` may be the whole path.
    while names and not os.path.isdir("/".join([mount, *names])):  # noqa: PTH112
        del names[0]
    return ["/".join([mount, *names[:depth]]) for depth in range(len(names) + 1)]
