"""Convolution and matrix product. Each kind has a file, for its own inner loop."""

from __future__ import annotations

from ulna.backends.codegen.steps import Task
from ulna.backends.cpu.kernels.contraction.coded import CodedContraction
from ulna.backends.cpu.kernels.contraction.paired import PairedContraction
from ulna.backends.cpu.kernels.contraction.plain import Contraction
from ulna.backends.cpu.kernels.contraction.routed import RoutedContraction
from ulna.backends.cpu.kernels.contraction.squares import SquareContraction
from ulna.backends.cpu.kernels.kernel import Job
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.prepare.coded import CodedContract
from ulna.backends.cpu.prepare.paired import PairedContract
from ulna.backends.cpu.prepare.routed import RoutedContract
from ulna.backends.cpu.prepare.tiled import Contract

_KINDS = {
    Contract: Contraction,
    CodedContract: CodedContraction,
    PairedContract: PairedContraction,
    RoutedContract: RoutedContraction,
}


def contraction_job(task: Task, op: Contract, machine: Machine, by_rows: bool) -> Job:
    kind = SquareContraction if op.dot.rows > 1 else _KINDS[type(op)]
    return kind(task, machine, by_rows).job()
