"""macOS on Apple silicon. It follows Apple's documentation and the source of XNU, its kernel."""

from __future__ import annotations

import ctypes
import mmap
import os
import select
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from .base import Abi
from .posix import Posix

# From <sys/mman.h>.
_MAP_PRIVATE, _MAP_JIT, _MAP_ANON = 0x2, 0x800, 0x1000
# These names came with macOS 12. All of Apple's cores have the baseline.
_ARM_FEATURES = {"i8mm": "hw.optional.arm.FEAT_I8MM", "bf16": "hw.optional.arm.FEAT_BF16"}
_BASELINE = {"asimd", "asimdhp", "asimddp"}
# Level 0 is the fastest kind of core.
_FAST_CORES = "hw.perflevel0"
# A thread would get 512 KB, and gets this much on Linux.
_STACK_BYTES = 8 << 20
# Where `struct statfs` has `f_fstypename`.
_TYPE_NAME = slice(72, 88)


class AppleAbi(Abi):
    """Apple's calls differ from Linux's only for variadic, narrow and stack arguments.

    Generated code passes none of those. It leaves x18 alone on every system.
    """

    # Apple requires that x29 always points to a frame record.
    attributes = '"frame-pointer"="all"'
    # `sem_init` is not implemented. These are Mach's, which unlike libdispatch's allow a fork.
    semaphore_wait = ("semaphore_wait", ())
    semaphore_post = ("semaphore_signal", ())
    semaphore_is_handle = True
    clock = 8  # CLOCK_UPTIME_RAW. CLOCK_MONOTONIC counts whole microseconds.


class MacOs(Posix):
    name = "macOS"
    architectures = ("aarch64",)
    abi = AppleAbi()
    executable_memory_guards = "the hardened runtime does without com.apple.security.cs.allow-jit"

    def _sysctl(self, name: str) -> bytes:
        """Nothing if there is no such name."""
        value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
        answer = value, ctypes.byref(size)
        failed = self._libc.sysctlbyname(name.encode(), *answer, None, ctypes.c_size_t(0))
        return b"" if failed else value.raw[: size.value]

    def _number(self, name: str) -> int:
        """Some have 32 bits and some 64."""
        return int.from_bytes(self._sysctl(name), "little")

    def arm_features(self) -> set[str]:
        return _BASELINE | {name for name, key in _ARM_FEATURES.items() if self._number(key)}

    def arm_identity(self) -> str:
        """A process cannot read the part, so the chip's name follows Apple's number."""
        brand = self._sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")
        return f"0x61 {brand}"

    def cache_sizes(self) -> dict[int, int]:
        names = ("l1dcachesize", "l2cachesize", "cpusperl2")
        level1, cluster, sharers = (self._number(f"{_FAST_CORES}.{name}") for name in names)
        sizes = {1: level1, 2: cluster // max(sharers, 1)}
        return {level: size for level, size in sizes.items() if size}

    def usable_cores(self) -> int:
        """The performance cores. A kernel would only wait for a part on an efficiency core."""
        return self._number(f"{_FAST_CORES}.logicalcpu") or super().usable_cores()

    def map_code(self, code: bytes | bytearray) -> tuple[int, Callable[[], object]]:
        libc, size = self._libc, ctypes.c_size_t(len(code))
        libc.mmap.restype = ctypes.c_ssize_t
        access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        flags = _MAP_PRIVATE | _MAP_ANON | _MAP_JIT
        if (address := libc.mmap(None, size, access, flags, -1, ctypes.c_int64(0))) == -1:
            # XNU answers EINVAL to a process that lacks the entitlement.
            raise PermissionError(ctypes.get_errno(), "the system gives no memory for code")
        start, content = ctypes.c_void_p(address), bytes(code)
        # Each thread sees such memory as either writable or executable.
        try:
            libc.pthread_jit_write_protect_np(0)
            ctypes.memmove(start, content, len(content))
        finally:
            libc.pthread_jit_write_protect_np(1)
        libc.sys_icache_invalidate(start, size)
        return address, partial(libc.munmap, start, size)

    def start_thread(self, function: int, argument: int, attributes: Any = None) -> int | None:
        attributes = (ctypes.c_uint64 * 16)()
        self._libc.pthread_attr_init(attributes)
        self._libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
        try:
            return super().start_thread(function, argument, attributes)
        finally:
            self._libc.pthread_attr_destroy(attributes)

    def _task(self) -> ctypes.c_uint32:
        """`mach_task_self()`, which is a macro."""
        return ctypes.c_uint32.in_dll(self._libc, "mach_task_self_")

    def create_semaphore(self, address: int) -> bool:
        first_in_first_out, task = 0, self._task()
        failed = self._libc.semaphore_create(task, ctypes.c_void_p(address), first_in_first_out, 0)
        return not failed

    def post_semaphore(self, address: int) -> None:
        self._libc.semaphore_signal(ctypes.c_uint32.from_address(address))

    def destroy_semaphore(self, address: int) -> None:
        port = ctypes.c_uint32.from_address(address)
        self._libc.semaphore_destroy(self._task(), port)

    def cache_folder(self) -> Path | None:
        caches = os.path.expanduser("~/Library/Caches")  # noqa: PTH111
        return Path(caches, "ulna") if os.path.isabs(caches) else None  # noqa: PTH117

    def keeps_true_times(self, file: str | int) -> bool:
        return self._statfs(file)[_TYPE_NAME].startswith(b"apfs\0")

    def end_with_parent(self, parent: int) -> bool:
        # Type checkers on other systems know nothing of kqueue.
        events: Any = select
        queue = events.kqueue()
        ended = events.kevent(parent, events.KQ_FILTER_PROC, events.KQ_EV_ADD, events.KQ_NOTE_EXIT)
        try:
            queue.control([ended], 0)
        except ProcessLookupError:
            return False

        def watch() -> None:
            queue.control(None, 1)
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()
        return os.getppid() == parent
