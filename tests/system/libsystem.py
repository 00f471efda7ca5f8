"""A model of the parts of macOS's libSystem that Ulna uses, on top of Linux's C library.

It checks the order and the arguments of the calls. It cannot show that macOS agrees with it.
"""

import ctypes
import os
import platform
import threading
import time

import numpy as np

SYSCTL = {
    b"hw.perflevel0.logicalcpu": (4).to_bytes(4, "little"),
    b"hw.perflevel0.l1dcachesize": (128 << 10).to_bytes(4, "little"),
    b"hw.perflevel0.l2cachesize": (16 << 20).to_bytes(8, "little"),
    b"hw.perflevel0.cpusperl2": (4).to_bytes(4, "little"),
    b"hw.optional.arm.FEAT_I8MM": (1).to_bytes(4, "little"),
    b"machdep.cpu.brand_string": b"Apple M2\0",
}
_MAP_JIT, _APPLE_FLAGS, _LINUX_FLAGS = 0x800, 0x1002, 0x22
_READ, _WRITE, _EXECUTE = 1, 2, 4
_TASK, _CLOCK_UPTIME_RAW = 0x203, 8


class LibSystem:
    def __init__(self):
        self.libc, self.libc_mmap = ctypes.CDLL(None), ctypes.CDLL(None).mmap
        self.libc_mmap.restype = ctypes.c_ssize_t
        self.semaphores, self.waits, self.newest = {}, 0, None
        # Functions, since Ulna sets the result type of one, and generated code calls the others.
        self.mmap = lambda *arguments: self._mmap(*arguments)
        on_port = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint32)
        clock = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
        self.semaphore_wait = on_port(self._wait)
        self.semaphore_signal = on_port(lambda port: self.semaphores[port].release() or 0)
        self.clock_gettime = clock(self._clock)

    def __getattr__(self, name):
        assert not name.startswith("sem_"), "macOS has no unnamed semaphores"
        return getattr(self.libc, name)

    def __getitem__(self, name):
        return getattr(self, name)

    def sysctlbyname(self, name, value, size, new, new_size):
        if name not in SYSCTL:
            return -1
        value.raw, size._obj.value = SYSCTL[name], len(SYSCTL[name])
        return 0

    def _mmap(self, address, size, access, flags, descriptor, offset):
        """New code can be neither written nor run, until the calls that allow each."""
        assert (access, flags) == (_READ | _WRITE | _EXECUTE, _APPLE_FLAGS | _MAP_JIT)
        start = self.libc_mmap(address, size, _READ, _LINUX_FLAGS, descriptor, offset)
        self.newest, self.is_protected = (ctypes.c_void_p(start), size), True
        return start

    def pthread_jit_write_protect_np(self, is_protected):
        self.is_protected = is_protected
        self.libc.mprotect(*self.newest, _READ if is_protected else _READ | _WRITE)

    def sys_icache_invalidate(self, start, size):
        assert self.is_protected
        self.libc.mprotect(start, size, _READ | _EXECUTE)

    def semaphore_create(self, task, address, policy, value):
        assert (task.value, policy) == (_TASK, 0)
        port = ctypes.c_uint32.from_address(address.value).value = 0x1103 + len(self.semaphores)
        self.semaphores[port] = threading.Semaphore(value)
        return 0

    def semaphore_destroy(self, task, port):
        del self.semaphores[port.value]

    def _wait(self, port):
        semaphore = self.semaphores[port]
        self.waits += 1
        semaphore.acquire()
        return 0

    def _clock(self, clock, reading):
        if clock != _CLOCK_UPTIME_RAW:
            return -1
        return self.libc.clock_gettime(time.CLOCK_MONOTONIC, ctypes.c_void_p(reading))


def main():
    """Turn this process's system into a Mac with this CPU, and run a model on two threads."""
    import ulna
    from ulna.system import SYSTEM, macos

    SYSTEM.__class__, SYSTEM._libc = macos.MacOs, (library := LibSystem())
    SYSTEM.architectures, SYSTEM._task = (platform.machine(),), lambda: ctypes.c_uint32(_TASK)
    b, x = ulna.Builder(), np.ones((256, 256), np.float32)
    graph = b.build(y=b.matmul(b.input("x", x.shape), x))
    model = ulna.compile(graph, backends=["cpu"], threads=2, cache_dir=False)
    for run in range(1, 4):
        assert (model.run(x)["y"] == 256).all()
        # The worker is woken by each run, and then parks again.
        while library.semaphores and library.waits < run:
            model.run(x)
            time.sleep(0.02)
    assert 0 < sum(kernel.seconds for kernel in model.profile(x)) < 60
    model.close()
    assert library.waits or len(os.sched_getaffinity(0)) < 2
    assert not library.semaphores
    print("right")
