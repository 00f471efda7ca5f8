"""The process that compiles cases with one version of Ulna, and writes a listing for each.

It reads a pickled request from its standard input: the source folder, the simulated machine's name,
and the cases with the path of each one's listing. LLVM is not asked to generate machine code, and
nothing that Ulna generates is run.
"""

from __future__ import annotations

import dataclasses
import gc
import gzip
import io
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np

import ulna
from devtools.codediff import listing
from devtools.codediff.cases import Case
from devtools.codediff.machines import MACHINES, simulate
from ulna.backends.cpu import CpuBackend
from ulna.backends.gpu import GpuBackend
from ulna.backends.interface import Backend, Workload


class _Zeros(Workload):
    """Stands in for compiled code, so that a run can reach the parts that are compiled late."""

    def run(self, arguments: Sequence[Any], results: Sequence[Any], sizes: Any) -> None:
        for result in results:
            result[...] = 0


class Recorder:
    """Creating one patches llvmlite and Ulna's backends for the rest of the process."""

    def __init__(self, machine: str) -> None:
        self._modules: list[tuple[str, str]] = []
        self._uploads: list[str] = []
        self._programs: list[str] = []
        self._wants_generic = False
        simulate(MACHINES[machine], lambda data: self._uploads.append(listing.constants(data)))
        self._intercept_llvm()
        self._intercept(CpuBackend, self._describe_cpu)
        self._intercept(GpuBackend, self._describe_gpu)

    def _intercept_llvm(self) -> None:
        """Note each module's text and target machine, and give LLVM an empty module instead."""
        parse, create = llvm.parse_assembly, llvm.Target.create_target_machine
        # Every way to generate code ends in this function of llvmlite's C library.
        wrapper = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory
        emit = wrapper._cfn

        def parse_assembly(text: str, *arguments: Any) -> Any:
            module = parse(
                "".join(re.findall(r"^target triple .*", text, re.MULTILINE)), *arguments
            )
            module.original_text = text
            return module

        def create_target_machine(target: Any, **settings: Any) -> Any:
            machine = create(target, **settings)
            machine.description = f"; {target.triple} {dict(sorted(settings.items()))}"
            return machine

        def emit_object(machine: Any, module: Any, is_object: int, error: Any) -> Any:
            if is_object:
                self._modules.append((module.original_text, machine.description))
            return emit(machine, module, is_object, error)

        llvm.parse_assembly, wrapper._cfn = parse_assembly, emit_object
        llvm.Target.create_target_machine = create_target_machine

    def _intercept(self, backend_class: type[Backend], describe: Any) -> None:
        real_compile = backend_class.compile

        def compile(backend: Backend, graph: Any) -> Workload:
            self._modules, self._uploads = [], []
            is_generic = not all(_is_static(value) for value in graph.arguments)
            if self._wants_generic and not is_generic:
                return _Zeros()
            try:
                lines = describe(backend, real_compile(backend, graph), is_generic)
                self._programs.append("\n".join(lines))
            except Exception as error:
                # Left to the runtime, this would only hand the graph to the next backend.
                self._programs.append(_failure(error))
            return _Zeros()

        backend_class.compile, backend_class.handle_factory = compile, Backend.handle_factory

    def _describe_cpu(self, _: Backend, workload: Workload, is_generic: bool) -> Iterator[str]:
        if not self._modules:
            raise RuntimeError("the cpu backend gave llvmlite nothing to compile in this process")
        if not is_generic:
            yield f"arena: {workload.arena_bytes({})} bytes"
        yield from map(listing.constants, _arrays_in(workload))
        yield from listing.llvm_listing(self._modules)

    def _describe_gpu(self, backend: Backend, *_: Any) -> Iterator[str]:
        yield from self._uploads
        dumps = backend.options.dump_dir.glob("*.wgsl")
        for path in sorted(dumps, key=lambda path: (len(path.name), path.name)):
            yield listing.wgsl_listing(path.read_text())
            path.unlink()

    def record(self, case: Case) -> str:
        self._programs, self._wants_generic = [], case.is_generic
        try:
            with tempfile.TemporaryDirectory() as folder:
                _compile(case, folder)
        except Exception as error:
            self._programs.append(_failure(error))
        if not self._programs and not case.is_generic:
            self._programs.append(f"{listing.FAILURE}nothing was compiled")
        return "".join(f"program {n}\n{text}\n" for n, text in enumerate(self._programs))


def _compile(case: Case, dump_dir: str) -> None:
    options = {"cache_dir": False, **case.options}
    if "gpu" in options["backends"]:
        options["dump_dir"] = dump_dir
    source = case.model.source()
    graph = ulna.read(source)
    if not case.is_generic:
        feed = dict(zip(graph.inputs, case.model.arrays(), strict=True))
        shapes = {name: array.shape for name, array in feed.items()}
        model = ulna.load(source, input_shapes=shapes, **options)
        # The zeros that stand in for results can lead to an index that is out of range.
        with model, suppress(ulna.InputError):
            model.run(feed)
    elif not all(map(_is_static, graph.inputs.values())):
        with ulna.compile(dataclasses.replace(graph, default_shapes={}), **options) as model:
            # A version without `prepare` compiles shape-generic code to report the placement.
            _ = model.prepare() if hasattr(model, "prepare") else model.placement


def _is_static(value: Any) -> bool:
    return all(isinstance(size, int) for size in value.shape)


def _failure(error: Exception) -> str:
    return f"{listing.FAILURE}{type(error).__name__}: {error}"


def _arrays_in(workload: Workload) -> list[np.ndarray]:
    """The arrays that the compile cache would store for a workload: its packed constants."""
    arrays = []

    class Collector(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, np.ndarray):
                return None
            arrays.append(item)
            return len(arrays)

    Collector(io.BytesIO()).dump(workload)
    return arrays


def main() -> None:
    source, machine, requests = pickle.load(sys.stdin.buffer)
    if not Path(ulna.__file__).is_relative_to(source):
        raise SystemExit(f"expected the Ulna in {source}, but imported {ulna.__file__}")
    recorder = Recorder(machine)
    gc.set_threshold(100_000)
    for case, path in requests:
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(gzip.compress(recorder.record(case).encode(), compresslevel=1))
        partial.replace(path)


if __name__ == "__main__":
    main()
