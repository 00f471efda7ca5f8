"""A node on its way into a file, and the operator that stands for one of Arm NN's layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ulna.formats.armnn import schema
from ulna.formats.armnn.tensors import info_of
from ulna.ir.nodes import Node, Op, Value
from ulna.ir.types import TensorType

# Gives the same results from layers and simpler operators, or None if it has no way to.
Translation: TypeAlias = "Callable[[NodeContext], Value | Sequence[Value] | None]"


class ArmnnLayer(Op):
    """A layer of the file. `fields` are those of its table, but for its base."""

    kind: str
    fields: Mapping[str, Any]
    results: tuple[TensorType, ...]
    takes_quantized_types = True

    def infer(self, *operands: TensorType) -> Sequence[TensorType]:
        return self.results


@dataclass
class NodeContext:
    node: Node

    @property
    def op(self) -> Any:
        return self.node.op

    @property
    def inputs(self) -> Sequence[Value]:
        return self.node.inputs

    @property
    def x(self) -> Value:
        return self.node.inputs[0]

    @property
    def result(self) -> TensorType:
        return self.node.outputs[0].type

    def layer_results(
        self,
        kind: str,
        operands: Sequence[Value],
        results: Sequence[TensorType],
        held: Mapping[str, Any] | None = None,
        **descriptor: Any,
    ) -> Sequence[Value]:
        """The results of a layer that holds the tables `held`, and whose descriptor is as given."""
        for type in (*(value.type for value in operands), *results):
            info_of(type)  # Raises if a file cannot hold such a tensor.
        table = schema.descriptor_of(kind)
        fields = {**(held or {}), **({"descriptor": table(**descriptor)} if table else {})}
        return ArmnnLayer(kind, fields, tuple(results)).apply(operands).outputs

    def layer(
        self,
        kind: str,
        operands: Sequence[Value] | None = None,
        result: TensorType | None = None,
        held: Mapping[str, Any] | None = None,
        **descriptor: Any,
    ) -> Value:
        """A layer with one result. By default it has the node's operands and result."""
        operands = self.inputs if operands is None else operands
        return self.layer_results(kind, operands, [result or self.result], held, **descriptor)[0]
