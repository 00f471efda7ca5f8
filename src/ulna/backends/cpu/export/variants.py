"""A graph's code for each instruction set of an object, with one pool of weights for all."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.backends.cpu.export.compact import compact
from ulna.backends.cpu.generate import GeneratedCode, generate_code
from ulna.backends.cpu.irbuilder.function import Function, Variable
from ulna.backends.cpu.irbuilder.instructions import Address
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.module import Module
from ulna.backends.cpu.isa.detection import has_features
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.storage import WeightPool
from ulna.ir.graph import Graph
from ulna.ir.types import INT64


def generate_variants(
    graph: Graph, machines: Sequence[Machine], weight_budget: int | None
) -> tuple[list[GeneratedCode], WeightPool]:
    """Code for the first of `machines`, and for each other one that is worth its room.

    With a `weight_budget`, all code is compact, and a variant that would exceed it is left out.
    """
    variants: list[GeneratedCode] = []
    pool = WeightPool()
    for machine in machines:
        # Few x86 CPUs lack AVX2, so their fallback is made small rather than fast.
        is_rare = len(machines) > 1 and not machine.isa.requires
        grown = pool.copy()
        code = generate_code(
            graph, compact(machine) if is_rare or weight_budget is not None else machine, grown
        )
        is_too_large = weight_budget is not None and grown.nbytes > max(weight_budget, pool.nbytes)
        if not variants or not (is_too_large or any(_serves_for(x, code) for x in variants)):
            variants.append(code)
            pool = grown
    return variants, pool


def _serves_for(earlier: GeneratedCode, later: GeneratedCode) -> bool:
    """Whether `later` makes no use of its extensions, as a float model makes none of VNNI."""
    a, b = earlier.module, later.module
    return a.isa.llvm_cpu == b.isa.llvm_cpu and a.has_code_of(b)


def add_chooser(module: Module, variants: Sequence[GeneratedCode]) -> Address:
    """`choose()` gives the number of the last variant that the CPU can run, or else 0."""
    k = Function(module.isa, "", returns=True)
    if len(variants) == 1:
        return module.add("choose", k, k.constant(0))
    # A hypervisor traps CPUID, so the answer is kept, plus one. Racing threads store the same.
    kept = Pointer(k, module.add_variable(), INT64)
    known = kept.load_acquire(0)
    k.leave_if(known.differs(0), known - 1)
    best = Variable(k.constant(0))
    for number, variant in enumerate(variants[1:], 1):
        can_run = has_features(module, k, variant.module.isa.requires)
        best.set(k.constant(number).where(can_run, best.get()))
    kept.store_release(0, best.get() + 1)
    return module.add("choose", k, best.get())
