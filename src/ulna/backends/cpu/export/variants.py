"""A graph's code for each instruction set of an object, with one pool of weights for all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from ulna.backends.cpu.export.compact import compact
from ulna.backends.cpu.export.unpacking import with_compact_weights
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
    graph: Graph, machines: Sequence[Machine], weight_budget: float | None
) -> tuple[list[GeneratedCode], WeightPool]:
    """Code for the first of `machines`, and for each other one that is worth its room.

    With a `weight_budget`, all code is compact, and a variant that would exceed it is left out.
    """
    variants: list[GeneratedCode] = []
    pool = WeightPool()
    for machine in machines:
        grown = pool.copy()
        if weight_budget is not None:
            shrink = partial(with_compact_weights, isa=machine.isa)
            code = generate_code(graph, compact(machine), grown, shrink)
        else:
            # Few x86 CPUs lack AVX2, so their fallback is made small rather than fast.
            is_rare = len(machines) > 1 and not machine.isa.requires
            code = generate_code(graph, compact(machine) if is_rare else machine, grown)
        if not variants and weight_budget is not None and grown.nbytes > weight_budget:
            # The budget is out of reach, so faster code is not given up for it.
            weight_budget = math.inf
        is_too_large = weight_budget is not None and grown.nbytes > weight_budget
        if not (is_too_large or any(_serves_for(earlier, code) for earlier in variants)):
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
