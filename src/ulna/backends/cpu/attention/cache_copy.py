"""The kernel of `CarryCache`: one pass over the rows in use, and zeros for the others."""

from __future__ import annotations

from ulna.backends.codegen.buffers import Contiguity
from ulna.backends.codegen.in_place import CacheCopy
from ulna.backends.codegen.indices import unbroadcast, unflatten
from ulna.backends.codegen.statements import Fusion
from ulna.backends.cpu.irbuilder.target import Isa
from ulna.backends.cpu.kernel import Job, Kernel
from ulna.backends.cpu.kernels.evaluator import VectorEvaluator
from ulna.backends.cpu.kernels.iteration import row_vectors, work_items
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.schedule.loop_nest import LoopNest
from ulna.backends.cpu.schedule.loops import LoopSchedule
from ulna.backends.cpu.schedule.tiled_op import ScheduledOp
from ulna.ir.dims import Dim, product
from ulna.ir.nodes import Node, Value
from ulna.ir.types import INT64, TensorType
from ulna.ops.kv_cache import CarryCache


def lower_carry_cache(node: Node) -> Value | None:
    if not isinstance(node.op, CarryCache):
        return None
    return CopyRowsInUse(node.op.capacity)(*node.inputs)


class CopyRowsInUse(ScheduledOp, CacheCopy):
    capacity: Dim

    def infer(self, past: TensorType, counts: TensorType) -> TensorType:
        batch, heads, _, size = past.shape
        return past.with_shape((batch, heads, self.capacity, size))

    def operand_contiguity(self, position: int) -> Contiguity:
        return Contiguity.ROWS

    def schedule(self, fusion: Fusion, machine: Machine, by_rows: bool) -> LoopSchedule:
        result = fusion.value.type
        return LoopSchedule(
            work_items=product(result.shape[:2]),
            cycles=result.nbytes // max(int(machine.core.memory_bytes_per_cycle), 1),
            nest=LoopNest(result.shape, 3, 4 * machine.isa.lanes(result.dtype)),
            parallel_axes=2,
        )

    def job(self, fusion: Fusion, schedule: LoopSchedule, isa: Isa) -> Job:
        assert fusion.anchor
        past, counts = (fusion.views[value] for value in fusion.anchor.inputs)
        dtype, nest = fusion.anchor.output.dtype, schedule.nest

        def generate(k: Kernel, begin: Dim, end: Dim) -> None:
            for item in work_items(k, begin, end, schedule.work_items):
                batch, head = unflatten(item, nest.shape[:2])
                offset = counts.offset(unbroadcast((batch, 0, 0, 0), counts.shape))
                count = k.reading(counts).vector(offset).to(INT64)
                in_use = k.index(count.at_least(0).at_most(k.integer(past.shape[2])))
                for row in k.between(0, in_use, past.shape[2]):
                    for elements in row_vectors(k, nest, (batch, head, row)):
                        x = k.reading(past).load(past.offset(elements.index), elements.mask)
                        VectorEvaluator(k, fusion, elements, x).store()
                for row in k.between(in_use, self.capacity, self.capacity):
                    for elements in row_vectors(k, nest, (batch, head, row)):
                        zeros = k.constant(0, dtype, elements.lanes)
                        VectorEvaluator(k, fusion, elements, zeros).store()

        return Job("Copy cache", fusion.layers, schedule, generate)
