"""Reading a `.tosa` file's blocks into a graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ulna.errors import ModelError, UlnaError, UnsupportedError
from ulna.flatbuffers import decode, span
from ulna.ir.conditions import require
from ulna.ir.dims import is_static, static, symbol
from ulna.ir.graph import Graph, State
from ulna.ir.nodes import Layer, Value, constant, origin
from ulna.ir.types import Array, TensorType
from ulna.limits import LAYERS, NESTING, OPERANDS, spend_memory
from ulna.ops.control import If, While
from ulna.ops.elementwise import Bitcast
from ulna.tosa import schema
from ulna.tosa.operators import Call, compute
from ulna.tosa.operators.elementwise import unsigned
from ulna.tosa.signatures import needs_of, sorted_needs
from ulna.tosa.tensors import MAX_RANK, dtype_of, unpack


def read_graph(data: bytes) -> Graph:
    file = _File(data)
    main = _Block(file, "main")
    arguments = [main.argument(name) for name in main.table.inputs]
    current = [Value(value.type) for value in file.variables.values()]
    given = zip(main.table.inputs, arguments, strict=True)
    results = main.run([*(main.as_declared(name, value) for name, value in given), *current])
    count = len(main.table.outputs)
    states = zip(file.variables.items(), current, results[count:], strict=True)
    return Graph(
        dict(zip(main.table.inputs, arguments, strict=True)),
        dict(zip(main.table.outputs, map(_as_unsigned_if_flagged, results), strict=False)),
        tuple(State(name, now, after, np.asarray(v.data)) for (name, v), now, after in states),
        layers=tuple(file.layers),
        tensors={name: _as_unsigned_if_flagged(value) for name, value in main.values.items()},
        default_shapes={
            name: tuple(size if isinstance(size, int) else 1 for size in value.shape)
            for name, value in zip(main.table.inputs, arguments, strict=True)
            if not is_static(value.shape)
        },
        metadata=sorted_needs(file.needs),
    )


def _as_unsigned_if_flagged(value: Value) -> Value:
    """The unsigned result of a RESCALE with `output_unsigned`, which TOSA declares as signed."""
    made = value.made_by(Bitcast)
    return made[1][0] if made else value


def _kind(operator: schema.Operator) -> str:
    if not 0 < operator.op <= len(schema.OPERATORS):
        raise UnsupportedError(f"operator number {operator.op} is not one of TOSA 1.0")
    return schema.OPERATORS[operator.op - 1]


def _type(tensor: schema.Tensor) -> TensorType:
    """A size of -1 becomes a symbol. That is how Arm's converter writes a dynamic batch."""
    if tensor.is_unranked or any(size < 1 and size != -1 for size in tensor.shape):
        given = "no rank" if tensor.is_unranked else list(tensor.shape)
        raise ModelError(f"{tensor.name!r} needs a shape of positive sizes; it has {given}")
    if len(tensor.shape) > MAX_RANK:
        raise ModelError(f"{tensor.name!r} has {len(tensor.shape)} axes; the most is {MAX_RANK}")
    shape = (
        symbol(f"{tensor.name}[{axis}]" if axis else "batch", 1) if size == -1 else size
        for axis, size in enumerate(tensor.shape)
    )
    return TensorType(tuple(shape), dtype_of(tensor.type))


def _require_declared(value: Value, tensor: schema.Tensor) -> None:
    declared = _type(tensor)
    rule = f"it gives {value.type}, but declares {declared}"
    require((value.dtype, value.rank) == (declared.dtype, declared.rank), rule)
    for size, stated in zip(value.shape, tensor.shape, strict=True):
        require(stated in (size, -1) or not isinstance(size, int), rule)


class _File:
    """The state that all blocks share.

    Variables become plain data flow: each block's graph takes them as extra arguments after its
    inputs, and returns them as extra results after its outputs.
    """

    def __init__(self, data: bytes) -> None:
        root = decode(schema.File, data)
        if root.version is None or root.version.major != 1:
            found = f"{root.version.major}.{root.version.minor}" if root.version else "no version"
            raise UnsupportedError(f"expected a file of TOSA 1.0, but it has {found}")
        self.data = data
        self.blocks = {block.name: block for region in root.regions for block in region.blocks}
        LAYERS.check(sum(len(block.operators) for block in self.blocks.values()), "the model has")
        self.layers: list[Layer] = []
        self.needs: set[str] = set()
        self.variables: dict[str, Value] = {}
        self._bodies: dict[str, Graph] = {}
        # How many layers each block has, and how many all calls so far add, if every call is
        # inlined.
        self._sizes: dict[str, int] = {}
        self._expanded = 0
        self._open = ["main"]
        for tensor in (t for block in self.blocks.values() for t in block.tensors if t.variable):
            name, type = tensor.variable_name or tensor.name, _type(tensor)
            if self._bytes(tensor).size:
                self.variables[name] = self.constant(tensor)
            elif name not in self.variables:
                spend_memory(int(type.nbytes))
                zeros = np.broadcast_to(np.zeros((), type.dtype), static(type.shape))
                self.variables[name] = constant(zeros)

    def _bytes(self, tensor: schema.Tensor) -> Array:
        if tensor.offset <= 1:
            return tensor.data
        start = span(self.data, tensor.offset, tensor.size)
        return np.frombuffer(self.data, np.uint8, tensor.size, start)

    def constant(self, tensor: schema.Tensor) -> Value:
        return constant(unpack(self._bytes(tensor), tensor.type, static(_type(tensor).shape)))

    def body(self, name: str) -> Graph:
        require(name not in self._open, f"the block {name!r} calls itself")
        NESTING.check(len(self._open), "blocks nest to")
        if name not in self._bodies:
            self._open.append(name)
            block, before = _Block(self, name), self._expanded
            types = [_type(block.tensor(given)) for given in block.table.inputs]
            types += [value.type for value in self.variables.values()]
            self._bodies[name] = Graph.trace(lambda *arguments: block.run(arguments), types)
            self._open.pop()
            self._sizes[name] = len(block.table.operators) + self._expanded - before
            self._expanded = before
        self._expanded += self._sizes[name]
        LAYERS.check(self._expanded, "with each call expanded, the model has at least")
        return self._bodies[name]


class _Block:
    def __init__(self, file: _File, name: str) -> None:
        require(name in file.blocks, f"the file has no block named {name!r}")
        self.file, self.table = file, file.blocks[name]
        self.tensors = {tensor.name: tensor for tensor in self.table.tensors}
        self.shapes = {shape.name: shape for shape in self.table.shapes}
        self.values: dict[str, Value] = {}
        self.variables: dict[str, Value] = {}
        self._readers: dict[str, list[schema.Operator]] = defaultdict(list)
        for operator in self.table.operators:
            OPERANDS.check(max(len(operator.inputs), len(operator.outputs)), "a layer has")
            for operand in operator.inputs:
                self._readers[operand].append(operator)

    def tensor(self, name: str) -> schema.Tensor:
        require(name in self.tensors, f"the tensor {name!r} is not declared")
        return self.tensors[name]

    def argument(self, name: str) -> Value:
        """A value for an input. It is unsigned if every operator that reads it flags it so."""
        type, readers = _type(self.tensor(name)), self._readers[name]
        flags = [getattr(reader.attribute, "input_unsigned", False) for reader in readers]
        if flags and all(flags) and type.dtype.kind == "i":
            return Value(TensorType(type.shape, unsigned(type.dtype)))
        return Value(type)

    def as_declared(self, name: str, value: Value) -> Value:
        dtype = dtype_of(self.tensor(name).type)
        return value if value.dtype == dtype else Bitcast(dtype)(value)

    def run(self, arguments: Sequence[Value]) -> list[Value]:
        count = len(self.table.inputs)
        self.values = dict(zip(self.table.inputs, arguments, strict=False))
        require(len(self.values) == count, "two inputs have one name")
        self.variables = dict(zip(self.file.variables, arguments[count:], strict=True))
        for operator in self._in_order():
            kind, name = _kind(operator), operator.outputs[0] if operator.outputs else ""
            try:
                self._define(operator.outputs, self._results(kind, operator))
            except UlnaError as error:
                raise type(error)(f"{name!r} ({kind}): {error}") from None
        return [*map(self._value, self.table.outputs), *self.variables.values()]

    def _in_order(self) -> Iterator[schema.Operator]:
        """The operators in file order, except that each is delayed until its operands exist."""
        waiting: dict[str, list[schema.Operator]] = defaultdict(list)
        pending = list(reversed(self.table.operators))
        while pending:
            operator = pending.pop()
            late = (n for n in operator.inputs if n not in self.values and not self._variable(n))
            if (name := next(late, None)) is not None:
                waiting[name].append(operator)
                continue
            yield operator
            pending += [other for name in operator.outputs for other in waiting.pop(name, [])[::-1]]
        require(not waiting, f"nothing computes {sorted(waiting)[:3]}")

    def _variable(self, name: str) -> str | None:
        tensor = self.tensors.get(name)
        return (tensor.variable_name or name) if tensor and tensor.variable else None

    def _value(self, name: str) -> Value:
        if variable := self._variable(name):
            require(variable in self.variables, f"the variable {variable!r} is not declared")
            self.file.needs.add("variable")
            value = self.variables[variable]
            require(value.type == _type(self.tensor(name)), f"{variable!r} has two types")
            return value
        require(name in self.values, f"nothing computes {name!r}")
        return self.values[name]

    def _type_name(self, name: str) -> str:
        return "SHAPE" if name in self.shapes else self.tensor(name).type

    def _define(self, names: Sequence[str], results: Sequence[Value]) -> None:
        require(len(names) == len(results), f"it has {len(results)} results, not {len(names)}")
        for name, value in zip(names, results, strict=True):
            if name not in self.shapes:
                _require_declared(value, self.tensor(name))
            require(name not in self.values, f"{name!r} is computed twice")
            if variable := self._variable(name):
                self._value(name)
                self.variables[variable] = value
            else:
                self.values[name] = value

    def _results(self, kind: str, operator: schema.Operator) -> Sequence[Value]:
        if kind in ("CONST", "CONST_SHAPE"):
            require(
                (len(operator.inputs), len(operator.outputs)) == (0, 1), "it has one result only"
            )
            return [self._constant(kind, operator.outputs[0])]
        if kind == "VARIABLE":
            return [self._value(name) for name in operator.outputs]
        attributes: Any = operator.attribute
        expected = schema.ATTRIBUTES[kind]
        require(isinstance(attributes, expected) or not expected.fields, "it lacks its attributes")
        if kind == "CUSTOM":
            name = f"{attributes.domain_name}.{attributes.operator_name}"
            raise UnsupportedError(f"TOSA does not say what the custom operator {name!r} computes")
        types = [list(map(self._type_name, names)) for names in (operator.inputs, operator.outputs)]
        self.file.needs |= needs_of(kind, types[0], types[1], attributes)
        operands = [self._value(name) for name in operator.inputs]
        name = next(iter(operator.outputs), kind)
        self.file.layers.append(Layer(len(self.file.layers), name, kind, operator.outputs))
        with origin(self.file.layers[-1]):
            if kind in ("COND_IF", "WHILE_LOOP"):
                return self._control_flow(kind, attributes, [*operands, *self.variables.values()])
            return compute(Call(kind, attributes, dtype_of(types[1][0])), operands)

    def _constant(self, kind: str, name: str) -> Value:
        if kind == "CONST":
            return self.file.constant(self.tensor(name))
        require(name in self.shapes, f"the shape {name!r} is not declared")
        return constant(unpack(self.shapes[name].data, "SHAPE", (self.shapes[name].rank,)))

    def _control_flow(
        self, kind: str, attributes: Any, operands: Sequence[Value]
    ) -> Sequence[Value]:
        body = self.file.body
        if kind == "COND_IF":
            require(len(operands) > len(self.variables), "it needs a condition")
            results = If(body(attributes.then_graph), body(attributes.else_graph)).apply(operands)
        else:
            condition = _without_variables(body(attributes.cond_graph), self.variables)
            results = While(condition, body(attributes.body_graph)).apply(operands)
            require(len(results.outputs) == len(operands), "its body must give all that it takes")
        count = len(results.outputs) - len(self.variables)
        self.variables = dict(zip(self.variables, results.outputs[count:], strict=True))
        return results.outputs[:count]


def _without_variables(condition: Graph, variables: Mapping[str, Value]) -> Graph:
    count = len(condition.results) - len(variables)
    if not set(condition.results[count:]) <= set(condition.arguments):
        raise UnsupportedError("a loop's condition writes a variable")
    return Graph.between(condition.arguments, condition.results[:count])
