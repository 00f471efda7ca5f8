"""From a graph to a workload: generate, compile, link."""

from __future__ import annotations

import itertools
import logging
from pathlib import Path

from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.native.image import link
from ulna.backends.cpu.native.workload import CpuWorkload, KernelFacts
from ulna.backends.cpu.program import build_program
from ulna.ir.graph import Graph

_log = logging.getLogger(__name__)
_dumps = itertools.count()


def compile_graph(graph: Graph, machine: Machine, dump_dir: Path | None = None) -> CpuWorkload:
    program = build_program(graph, machine)
    module, storage = program.module, program.storage
    if dump_dir:
        dump_dir.mkdir(parents=True, exist_ok=True)
        stem = dump_dir / f"cpu-{next(_dumps)}"
        stem.with_suffix(".ll").write_text(str(module))
        stem.with_suffix(".s").write_text(module.assembly())
    image = link(module.object_files(), machine.isa.architecture)
    _log.debug(
        "%d launches in %d bytes of %s code", len(program.jobs), len(image.code), machine.isa.name
    )
    return CpuWorkload(
        image,
        storage.weights(),
        tuple(program.symbols),
        storage.arena_bytes,
        storage.live_bytes,
        machine.threads if program.is_threaded else 1,
        tuple(KernelFacts(j.name, j.layers, j.multiply_adds, j.numbers) for j in program.jobs),
    )
