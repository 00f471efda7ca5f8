"""From a graph to a workload: generate, compile, link."""

from __future__ import annotations

import itertools
import logging
from pathlib import Path
from pprint import pformat

from ulna.backends.codegen.statements import Fusion, Statement
from ulna.backends.cpu.generate import generate_code
from ulna.backends.cpu.kernel import Job
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.native.image import link
from ulna.backends.cpu.native.workload import CpuWorkload, KernelFacts
from ulna.backends.cpu.schedule.chains import Chain
from ulna.ir.graph import Graph

_log = logging.getLogger(__name__)
_dumps = itertools.count()


def compile_graph(graph: Graph, machine: Machine, dump_dir: Path | None = None) -> CpuWorkload:
    code = generate_code(graph, machine)
    module, storage = code.module, code.storage
    if dump_dir:
        dump_dir.mkdir(parents=True, exist_ok=True)
        stem = dump_dir / f"cpu-{next(_dumps)}"
        schedules = (f"{job.name}\n{pformat(job.schedule)}\n\n" for job in code.jobs.values())
        stem.with_suffix(".schedules").write_text("".join(schedules))
        stem.with_suffix(".ll").write_text(str(module))
        stem.with_suffix(".s").write_text(module.assembly())
    image = link(module.object_files(), machine.isa.architecture)
    _log.debug(
        "%d launches in %d bytes of %s code", len(code.jobs), len(image.code), machine.isa.name
    )
    return CpuWorkload(
        image,
        storage.weights(),
        tuple(code.symbols),
        storage.arena_bytes,
        storage.live_bytes,
        code.threads,
        tuple(_facts(statement, job) for statement, job in code.jobs.items()),
        code.in_place,
    )


def _facts(statement: Statement | Chain, job: Job) -> KernelFacts:
    members = (
        [stage.fusion for stage in statement.stages]
        if isinstance(statement, Chain)
        else [statement]
    )
    fusions = [member for member in members if isinstance(member, Fusion)]
    gemms = [
        each.anchor
        for each in fusions
        if each.anchor and getattr(each.anchor.op, "multiply_adds", 0) != 0
    ]
    return KernelFacts(
        job.name,
        job.layers,
        job.multiply_adds,
        job.numbers,
        tuple(dict.fromkeys(layer for node in gemms for layer in node.origin)),
        tuple((n, x.origin) for fusion in fusions for n, x in enumerate(fusion.indexing_nodes)),
    )
