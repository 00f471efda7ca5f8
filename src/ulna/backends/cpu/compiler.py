"""From a graph to a workload: generate, compile, link."""

from __future__ import annotations

import itertools
import logging
from pathlib import Path

from ulna.backends.codegen.statements import Fusion, Statement
from ulna.backends.cpu.kernel import Job
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.native.image import link
from ulna.backends.cpu.native.workload import CpuWorkload, KernelFacts
from ulna.backends.cpu.program import build_program
from ulna.backends.cpu.schedule.chains import Chain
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
        tuple(_facts(step, job) for step, job in program.jobs.items()),
    )


def _facts(step: Statement | Chain, job: Job) -> KernelFacts:
    members = [stage.fusion for stage in step.stages] if isinstance(step, Chain) else [step]
    tasks = [member for member in members if isinstance(member, Fusion)]
    gemms = [t.anchor for t in tasks if t.anchor and getattr(t.anchor.op, "multiply_adds", 0) != 0]
    return KernelFacts(
        job.name,
        job.layers,
        job.multiply_adds,
        job.numbers,
        tuple(dict.fromkeys(layer for node in gemms for layer in node.origin)),
        tuple((n, x.origin) for fusion in tasks for n, x in enumerate(fusion.indexing_nodes)),
    )
