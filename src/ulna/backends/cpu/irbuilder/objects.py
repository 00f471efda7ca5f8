"""From LLVM's text to an object file. Several threads can be generating machine code at once."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from ulna.backends.cpu.irbuilder.target import Isa
from ulna.errors import UnsupportedError
from ulna.system import SYSTEM

try:
    import llvmlite.binding as llvm
    from llvmlite.binding import ffi
except OSError as error:
    raise UnsupportedError(f"LLVM cannot be loaded, perhaps for lack of memory: {error}") from None

# A target machine serves one thread at a time. These are idle, by `isa`, triple and `optimize`.
_machines: dict[tuple[Isa, str, bool], list[Any]] = defaultdict(list)
# A child that was forked from the middle of LLVM's work would find its locks held for ever. So a
# fork takes `_in_llvm`, and waits for the threads that each hold one of `_generating` instead.
_in_llvm = threading.RLock()
_generating: set[threading.Lock] = set()


def _before_fork() -> None:
    _in_llvm.acquire()
    for lock in _generating.copy():
        with lock:
            pass


SYSTEM.on_fork(
    before=_before_fork, after_in_parent=_in_llvm.release, after_in_child=_in_llvm.release
)


def object_file_task(text: str, isa: Isa, optimize: bool) -> Callable[[], bytes]:
    """Parses `text` now, and leaves the slow part, code generation, to the returned function.

    Parsing takes many short calls, and another thread would wait for the GIL after each.
    """
    with _in_llvm:
        context, module = _parse(text)
        triple = module.triple
    task = partial(_generate, context, module, isa, triple, optimize)
    # If the task is never run, the cycle collector might otherwise free the context first.
    weakref.finalize(task, module.close).atexit = False
    return task


def assembly(text: str, isa: Isa) -> str:
    with _in_llvm:
        context, module = _parse(text)
        with context, module, _machine(isa, module.triple, True) as machine:
            return str(machine.emit_assembly(module))


def _parse(text: str) -> tuple[Any, Any]:
    module = llvm.parse_assembly(text, context := llvm.create_context())
    # Code generation aborts the process on what the verifier would have raised.
    module.verify()
    return context, module


def _generate(context: Any, module: Any, isa: Isa, triple: str, optimize: bool) -> bytes:
    """`TargetMachine.emit_object`, without the lock that llvmlite takes round every call.

    LLVM needs none between threads that each have a context and a target machine of their own.
    """
    unlocked, message = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn, ctypes.c_char_p()
    with _machine(isa, triple, optimize) as machine, _delaying_forks():
        buffer = unlocked(machine, module, 1, ctypes.byref(message))
    with _in_llvm, context, module:
        if not buffer:
            raise RuntimeError(message.value)
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        content = ctypes.string_at(start, size)
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return content


@contextmanager
def _delaying_forks() -> Iterator[None]:
    lock = threading.Lock()
    with _in_llvm:
        lock.acquire()
        _generating.add(lock)
    try:
        yield
    finally:
        _generating.remove(lock)
        lock.release()


@contextmanager
def _machine(isa: Isa, triple: str, optimize: bool) -> Iterator[Any]:
    with _in_llvm:
        if not (idle := _machines[isa, triple, optimize]):
            idle.append(_new_machine(isa, triple, optimize))
        machine = idle.pop()
    yield machine
    idle.append(machine)


@cache
def _register_targets() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _new_machine(isa: Isa, triple: str, optimize: bool) -> Any:
    _register_targets()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=isa.llvm_cpu,
        features=isa.llvm_features,
        opt=2 if optimize else 0,
        reloc="pic",
        codemodel="small",
    )
