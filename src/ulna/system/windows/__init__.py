"""Windows 10 and later, on x86-64."""

from __future__ import annotations

import ctypes
import hashlib
import io
import os
import signal
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ..base import Abi, System
from . import security
from .api import INFINITE, call, checked, kernel32, library, pointer

T = TypeVar("T")

# From <winnt.h>, <winbase.h> and <consoleapi.h>.
_MEM_COMMIT_AND_RESERVE, _MEM_RELEASE = 0x3000, 0x8000
_PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x04, 0x20
_STACK_SIZE_IS_A_RESERVATION = 0x10000
_SYNCHRONIZE, _IDLE_PRIORITY_CLASS = 0x100000, 0x40
_CREATE_NEW_PROCESS_GROUP, _CREATE_NO_WINDOW = 0x200, 0x8000000
_RELATION_CORE, _RELATION_CACHE, _RELATION_ALL, _INSTRUCTION_CACHE = 0, 2, 0xFFFF, 1
_JOB_EXTENDED_LIMITS, _JOB_TIME, _JOB_MEMORY = 9, 0x2, 0x100
_JOB_SILENT_BREAKAWAY, _JOB_KILL_ON_CLOSE = 0x1000, 0x2000
_STANDARD_OUTPUT, _STANDARD_ERROR, _VIRTUAL_TERMINAL_PROCESSING = -11, -12, 0x4
_STACK_BYTES = 8 << 20
_RETRY_SECONDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)


class WindowsAbi(Abi):
    # For this triple LLVM passes arguments in rcx, rdx, r8 and r9, saves rsi, rdi and xmm6 to
    # xmm15, uses no red zone, and calls `__chkstk` to touch each page of a large frame in turn.
    triple = "x86_64-pc-windows-gnu-elf"
    attributes = '"probe-stack"="__chkstk"'
    semaphore_wait = ("WaitForSingleObject", (INFINITE,))
    semaphore_post = ("ReleaseSemaphore", (1, 0))
    semaphore_is_handle = True
    yield_core = "SwitchToThread"
    clock = ("QueryPerformanceCounter", "QueryPerformanceFrequency")


class Windows(System):
    name = "Windows"
    architectures = ("x86_64",)
    abi = WindowsAbi()
    executable_memory_guards = "Arbitrary Code Guard does"

    def architecture(self) -> str:
        """Python's own, since one for x86-64 also runs on Arm, under emulation."""
        if "(AMD64)" in sys.version:
            return "x86_64"
        return "aarch64" if "(ARM64)" in sys.version else super().architecture()

    def cache_sizes(self) -> dict[int, int]:
        cores, caches = [], []
        for relation, record in _processor_records():
            if relation == _RELATION_CORE:
                # The higher a core's efficiency class, the faster it is.
                cores.append(struct.unpack_from("<xB22xQH", record))
            elif relation == _RELATION_CACHE:
                caches.append(struct.unpack_from("<B3xII20xQH", record))
        _, core, core_group = max(cores, key=lambda each: each[0], default=(0, 0, 0))
        return {
            level: size
            for level, size, kind, sharers, group in caches
            if level <= 2 and size and kind != _INSTRUCTION_CACHE
            if sharers & core and group == core_group
        }

    def usable_cores(self) -> int:
        own, whole = ctypes.c_size_t(), ctypes.c_size_t()
        call("GetProcessAffinityMask", call("GetCurrentProcess"), pointer(own), pointer(whole))
        # Both masks are zero if the process spans several groups of processors.
        return own.value.bit_count() or super().usable_cores()

    def usable_memory(self) -> int:
        status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX, which starts with its size.
        checked("GlobalMemoryStatusEx", pointer(status))
        return int(status[1])

    def c_function(self, name: str) -> int:
        for each in (ctypes.pythonapi, kernel32, library("ucrtbase"), library("ntdll")):
            with suppress(AttributeError):
                return ctypes.cast(each[name], ctypes.c_void_p).value or 0
        raise AttributeError(f"Windows has no function {name}")

    def map_code(self, code: bytes | bytearray) -> tuple[int, Callable[[], object]]:
        start = checked("VirtualAlloc", 0, len(code), _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)
        free = partial(call, "VirtualFree", start, 0, _MEM_RELEASE)
        ctypes.memmove(start, bytes(code), len(code))
        before = ctypes.c_uint32()
        if not call("VirtualProtect", start, len(code), _PAGE_EXECUTE_READ, pointer(before)):
            free()
            raise PermissionError("the system does not let Ulna run generated code")
        call("FlushInstructionCache", call("GetCurrentProcess"), start, len(code))
        return start, free

    def start_thread(self, function: int, argument: int) -> int | None:
        flags = _STACK_SIZE_IS_A_RESERVATION
        return call("CreateThread", 0, _STACK_BYTES, function, argument, flags, 0) or None

    def join_thread(self, handle: int) -> None:
        call("WaitForSingleObject", handle, INFINITE)
        call("CloseHandle", handle)

    def create_semaphore(self, address: int) -> bool:
        handle = call("CreateSemaphoreW", 0, 0, 2**31 - 1, 0)
        ctypes.c_size_t.from_address(address).value = handle
        return bool(handle)

    def post_semaphore(self, address: int) -> None:
        call("ReleaseSemaphore", ctypes.c_size_t.from_address(address).value, 1, 0)

    def destroy_semaphore(self, address: int) -> None:
        call("CloseHandle", ctypes.c_size_t.from_address(address).value)

    def cache_folder(self) -> Path | None:
        folder = Path(os.environ.get("LOCALAPPDATA", ""), "ulna", "cache")
        return folder if folder.is_absolute() else None

    def make_private_folder(self, folder: Path) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            security.make_private_folder(folder)

    def is_private(self, file: Path | int) -> bool:
        return security.is_private(file)

    def open_to_read(self, path: Path) -> io.FileIO:
        return _when_free(partial(super().open_to_read, path))

    def replace(self, new: Path, old: Path) -> None:
        # If it were read-only, the caller could not delete it after a failure.
        new.chmod(0o600)
        _when_free(partial(super().replace, new, old))

    @contextmanager
    def folder_lock(self, folder: Path) -> Iterator[None]:
        digest = hashlib.sha256(os.fsencode(os.path.normcase(folder))).hexdigest()
        # The system releases a mutex whose owner has died.
        mutex = call("CreateMutexW", 0, 0, f"Local\\ulna-{digest}")
        try:
            call("WaitForSingleObject", mutex, INFINITE)
            yield
        finally:
            call("ReleaseMutex", mutex)
            call("CloseHandle", mutex)

    def _installed_python(self) -> Path:
        return Path(sys.base_exec_prefix, "python.exe")

    def child_options(self, descriptors: Sequence[int] = ()) -> dict[str, Any]:
        return {"creationflags": _CREATE_NO_WINDOW | _CREATE_NEW_PROCESS_GROUP}

    def end_with_parent(self, parent: int) -> bool:
        def watch() -> None:
            call("WaitForSingleObject", handle, INFINITE)
            os._exit(1)

        if handle := call("OpenProcess", _SYNCHRONIZE, 0, parent):
            threading.Thread(target=watch, daemon=True).start()
        return bool(handle)

    def lower_priority(self) -> None:
        call("SetPriorityClass", call("GetCurrentProcess"), _IDLE_PRIORITY_CLASS)

    def limit_resources(self, cpu_seconds: int, memory_bytes: int) -> None:
        _put_in_job(call("GetCurrentProcess"), _JOB_TIME | _JOB_MEMORY, cpu_seconds, memory_bytes)

    def become(self, command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
        """Windows has no `exec`. This process waits for the program, and passes its status on."""
        import shutil
        import subprocess

        # Ctrl-C goes to every process of the console, and is the program's to handle.
        for number in (signal.SIGINT, signal.Signals["SIGBREAK"]):
            signal.signal(number, signal.SIG_IGN)
        # Windows alone would look beside this Python before it looked in PATH.
        program = shutil.which(command[0], path=environment.get("PATH")) or command[0]
        with subprocess.Popen([program, *command[1:]], env=environment) as child:
            # Killing this process kills the program, but not what the program has started.
            _put_in_job(child._handle, _JOB_KILL_ON_CLOSE | _JOB_SILENT_BREAKAWAY)  # type: ignore[attr-defined]
        sys.exit(ctypes.c_int32(child.returncode).value)

    def prepare_terminal(self) -> None:
        for stream_number in (_STANDARD_OUTPUT, _STANDARD_ERROR):
            handle, mode = call("GetStdHandle", stream_number), ctypes.c_uint32()
            if call("GetConsoleMode", handle, pointer(mode)):
                call("SetConsoleMode", handle, mode.value | _VIRTUAL_TERMINAL_PROCESSING)
        # A pipe or a file would get the ANSI code page, which lacks most characters.
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and "PYTHONIOENCODING" not in os.environ:
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def _when_free(action: Callable[[], T]) -> T:
    """An open file cannot be replaced, nor one be opened while it is replaced. Both soon pass.

    Besides Ulna's other processes, a virus scanner briefly opens each new file.
    """
    for seconds in _RETRY_SECONDS:
        with suppress(PermissionError):
            return action()
        time.sleep(seconds)
    return action()


def _processor_records() -> Iterator[tuple[int, bytes]]:
    """Each SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX: its relationship, and what follows its size."""
    size = ctypes.c_uint32()
    call("GetLogicalProcessorInformationEx", _RELATION_ALL, 0, pointer(size))
    buffer = ctypes.create_string_buffer(size.value)
    if call("GetLogicalProcessorInformationEx", _RELATION_ALL, pointer(buffer), pointer(size)):
        records = buffer.raw[: size.value]
        while records:
            relation, length = struct.unpack_from("<II", records)
            yield relation, records[8:length]
            records = records[length:]


def _put_in_job(process: int, flags: int, cpu_seconds: int = 0, memory_bytes: int = 0) -> None:
    """The job's handle stays open until this process ends."""
    # A JOBOBJECT_EXTENDED_LIMIT_INFORMATION. Its time is in units of 100 ns.
    limits = struct.pack("<q8xI92xQ24x", cpu_seconds * 10**7, flags, memory_bytes)
    job = call("CreateJobObjectW", 0, 0)
    call("SetInformationJobObject", job, _JOB_EXTENDED_LIMITS, limits, len(limits))
    call("AssignProcessToJobObject", job, process)
