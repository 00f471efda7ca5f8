"""Short forms of SiLU and GELU. In a layer with few channels, they take as long as the products.

With `precision="float16"` they are shorter still. Their results then mostly become the next layer's
16-bit operands, so an error of 1e-4 is lost in that rounding.
"""

from __future__ import annotations

from ulna.backends.cpu.kernels.fast_swish import FastSwish
from ulna.backends.cpu.kernels.silu import Silu
from ulna.backends.cpu.machine import Machine
from ulna.ir.nodes import Node, Value
from ulna.ir.rewrite import Uses
from ulna.ir.types import FLOAT32
from ulna.ops.activations import Gelu
from ulna.ops.elementwise import Unary
from ulna.passes.rules import applied, both_orders, match_scaling

# A weighted minimax fit of the normal distribution's logit. GELU is then within 1.2e-5.
_GELU_SLOPE = (1.193015e-6, -3.815904e-5, -3.974639e-4, 0.07323659, 1.595525)


def lower_activation(node: Node, uses: Uses, machine: Machine) -> Value | None:
    if node.outputs[0].dtype != FLOAT32:
        return None
    if node.op == Gelu() and machine.allows_float16:
        return FastSwish(_GELU_SLOPE)(*node.inputs)
    for x, gate in both_orders(applied(node.outputs[0], "mul")):
        if (
            (sigmoid := gate.made_by(Unary))
            and sigmoid[0].function == "sigmoid"
            and uses.once(gate)
        ):
            (argument,) = sigmoid[1]
            source, factor = (x, 1.0) if argument is x else match_scaling(argument) or (None, 0)
            if source is x:
                return (FastSwish((factor,)) if machine.allows_float16 else Silu(factor))(x)
    return None
