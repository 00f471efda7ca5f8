"""Control flow in which shapes do not change, so that a backend can compile it whole.

A body may read only its own arguments and constants. `host_flow` has the control flow in which
shapes do change.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.ir.conditions import require, require_equal
from ulna.ir.dims import Dim, static
from ulna.ir.graph import Graph
from ulna.ir.nodes import Op, Value
from ulna.ir.types import BOOL, Array, TensorType
from ulna.ops.evaluation import evaluate


def _match(types: Sequence[TensorType], values: Sequence[Value], what: str) -> None:
    require(len(types) == len(values), f"{what}: {len(types)} and {len(values)} tensors")
    for type, value in zip(types, values, strict=True):
        same = (type.dtype, type.rank) == (value.dtype, value.rank)
        require(same, f"{what}: {type} and {value.type} differ")
        for a, b in zip(type.shape, value.shape, strict=True):
            require_equal(a, b, what)


def _require_flag(type: TensorType) -> None:
    require(type.dtype == BOOL and type.size == 1, "a condition must be one bool")


class If(Op):
    """Run `then` or `otherwise`. The operands are a bool, followed by the branches' arguments."""

    then: Graph
    otherwise: Graph
    takes_quantized_types = True

    def infer(self, flag: TensorType, *operands: TensorType) -> list[TensorType]:
        _require_flag(flag)
        for branch in (self.then, self.otherwise):
            _match(operands, branch.arguments, "the branch's arguments")
        results = [value.type for value in self.then.results]
        _match(results, self.otherwise.results, "the branches' results")
        return results

    def evaluate(self, flag: Array, *operands: Array) -> list[Array]:
        return evaluate(self.then if flag.item() else self.otherwise, operands)


class While(Op):
    """Run `body` for as long as `condition` gives true.

    Both graphs take all the operands. If `body` has `n` results, the first `n` operands are
    loop-carried, and their last values are the results. The other operands do not change.
    """

    condition: Graph
    body: Graph
    takes_quantized_types = True

    def infer(self, *operands: TensorType) -> Sequence[TensorType]:
        for graph in (self.condition, self.body):
            _match(operands, graph.arguments, "the loop's arguments")
        require(len(self.condition.results) == 1, "the condition must have one result")
        _require_flag(self.condition.results[0].type)
        carried = operands[: len(self.body.results)]
        _match(carried, self.body.results, "the loop's carried values")
        return carried

    def evaluate(self, *operands: Array) -> list[Array]:
        values, count = list(operands), len(self.body.results)
        while evaluate(self.condition, values)[0].item():
            values[:count] = evaluate(self.body, values)
        return values[:count]


class Scan(Op):
    """Run `body` `length` times.

    The first `carries` operands are loop-carried. The next `scanned` operands are sequences: step
    `n` sees element `n` of their first axis. Any further operands are the same at every step. The
    body's first `carries` results are the next carried values, and its other results are stacked
    along a new first axis.
    """

    body: Graph
    length: Dim
    carries: int
    scanned: int
    takes_quantized_types = True

    def infer(self, *operands: TensorType) -> list[TensorType]:
        seen = list(operands)
        for n in range(self.carries, self.carries + self.scanned):
            require(n < len(seen) and seen[n].rank, "a scanned operand needs an axis")
            require_equal(seen[n].shape[0], self.length, "a scanned operand has another length")
            seen[n] = seen[n].with_shape(seen[n].shape[1:])
        _match(seen, self.body.arguments, "the loop's arguments")
        results = self.body.results
        _match(seen[: self.carries], results[: self.carries], "the loop's carried values")
        stacked = [v.type.with_shape((self.length, *v.shape)) for v in results[self.carries :]]
        return seen[: self.carries] + stacked

    def evaluate(self, *operands: Array) -> list[Array]:
        end, length = self.carries + self.scanned, int(self.length)
        carried, scanned = list(operands[: self.carries]), operands[self.carries : end]
        stacks = [
            np.empty((length, *static(value.shape)), value.dtype)
            for value in self.body.results[self.carries :]
        ]
        for n in range(length):
            results = evaluate(
                self.body, [*carried, *(x[n, ...] for x in scanned), *operands[end:]]
            )
            carried = results[: self.carries]
            for stack, result in zip(stacks, results[self.carries :], strict=True):
                stack[n] = result
        return carried + stacks
