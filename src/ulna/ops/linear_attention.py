"""Linear attention: a recurrence whose state is a matrix that maps keys to values."""

from __future__ import annotations

from ulna.ir.conditions import require
from ulna.ir.nodes import Op, Value
from ulna.ops.elementwise import unary
from ulna.ops.movement import move_axis
from ulna.ops.recurrent import scan
from ulna.ops.reduction import reduce


class LinearAttention(Op):
    """For each token: decay the state, add `outer(key, value)`, and output `query @ state`.

    The state is `[batch, heads, key size, value size]`. The key and the value are
    `[batch, length, heads, size]`. The query is `[batch, length, heads, group, size]`, where a
    group's query heads share one state.

    If `gated`, the next operand is the logarithm of the decay, which broadcasts against the key.
    `corrects` selects the delta rule. The last operand is then a rate, which broadcasts against the
    value, and `rate * (value - key @ state)` takes the place of the value.

    The results are the outputs, the last state and, if `keeps_states`, the state after each token.
    """

    gated: bool
    corrects: bool
    keeps_states: bool = False

    def decompose(
        self, state: Value, query: Value, key: Value, value: Value, *gates: Value
    ) -> list[Value]:
        require(len(gates) == self.gated + self.corrects, "the gates do not fit the update rule")
        if self.gated:
            gates = (unary("exp", gates[0]), *gates[1:])
        tokens = [move_axis(x, 1, 0) for x in (query, key, value, *gates)]
        last, outputs, *states = scan(self._step, [state], tokens)
        return [move_axis(outputs, 0, 1), last, *(move_axis(x, 0, 1) for x in states)]

    def _step(
        self, state: Value, query: Value, key: Value, value: Value, *gates: Value
    ) -> list[Value]:
        if self.gated:
            state *= gates[0][..., None]
        if self.corrects:
            value = gates[-1] * (value - reduce("add", key[..., None] * state, [-2], keep=False))
        state += key[..., None] * value[..., None, :]
        output = reduce("add", query[..., None] * state[:, :, None], [-2], keep=False)
        return [state, output, state] if self.keeps_states else [state, output]
