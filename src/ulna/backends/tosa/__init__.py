"""The tosa backend: subgraphs as TOSA files, run by Arm's reference model in another process."""

from __future__ import annotations

import os
import sys
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from ulna.backends.codegen.scatters import may_sum_many
from ulna.backends.interface import Backend, Capabilities, Workload
from ulna.backends.tosa.long_sums import split_long_sums
from ulna.backends.tosa.worker import Worker
from ulna.backends.tosa.workload import TosaWorkload, mapped_exactly
from ulna.errors import UnsupportedError
from ulna.ir.dims import is_static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value
from ulna.ir.rewrite import with_operands
from ulna.ops.quantized import Rescale

if TYPE_CHECKING:
    from ulna.ir.nodes import Node


class TosaBackend(Backend):
    name = "tosa"
    capabilities = Capabilities(dynamic_shapes=False, cacheable=False)
    default_options: ClassVar[dict[str, Any]] = {"python": None}

    @cached_property
    def _worker(self) -> Worker:
        python = self.option("python") or os.environ.get("ULNA_TOSA_PYTHON") or sys.executable
        return Worker(os.fspath(python), self.options.threads)

    def declines(self, node: Node) -> str | None:
        # Start now, so that a missing package is an error. In `compile` it would only make the next
        # backend take over.
        self._worker.start()
        is_float_scheme = isinstance(node.op, Rescale) and node.op.scheme == "float"
        if is_float_scheme and self.options.rounding != "reference":
            return 'its rounding is TOSA\'s, not "nearest": ask for rounding="reference"'
        if may_sum_many(node):
            return "it may add too many updates to one element for float32"
        if not all(is_static(value.shape) for value in node.inputs + node.outputs):
            return None  # It is asked again when the sizes are known.
        operands = [Value(value.type, data=value.data) for value in node.inputs]
        arguments = [value for value in operands if value.data is None]
        try:
            mapped_exactly(Graph.between(arguments, with_operands(node, operands).outputs))
        except UnsupportedError as error:
            return str(error)
        return None

    def compile(self, graph: Graph) -> Workload:
        return TosaWorkload(split_long_sums(graph), self._worker)
