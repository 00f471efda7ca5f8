"""Convolution and matrix product. Each kind has a file, for its own inner loop."""

from __future__ import annotations

from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.kernel import Job
from ulna.backends.cpu.kernels.contraction.coded import CodedContraction
from ulna.backends.cpu.kernels.contraction.paired import PairedContraction
from ulna.backends.cpu.kernels.contraction.plain import Contraction
from ulna.backends.cpu.kernels.contraction.routed import RoutedContraction
from ulna.backends.cpu.kernels.contraction.squares import SquareContraction
from ulna.backends.cpu.lowering.coded import CodedContract
from ulna.backends.cpu.lowering.paired import PairedContract
from ulna.backends.cpu.lowering.routed import RoutedContract
from ulna.backends.cpu.lowering.tiled import Contract
from ulna.backends.cpu.machine import Machine

_KINDS = {
    Contract: Contraction,
    CodedContract: CodedContraction,
    PairedContract: PairedContraction,
    RoutedContract: RoutedContraction,
}


def contraction_job(fusion: Fusion, op: Contract, machine: Machine, by_rows: bool) -> Job:
    kind = SquareContraction if op.dot.rows > 1 else _KINDS[type(op)]
    return kind(fusion, machine, by_rows).job()
