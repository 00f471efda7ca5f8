"""A layer whose structure only a run can tell, such as one whose axis is an input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ulna.errors import InputError, ModelError
from ulna.formats.tflite.file import Tensor
from ulna.ir.dims import fresh_symbol
from ulna.ir.graph import Graph
from ulna.ir.nodes import Value, constant
from ulna.ir.types import Array, TensorType, is_integer
from ulna.ops.host import Host, Python, collect_definitions

Convert = Callable[[Sequence[Value | None]], Sequence[Value]]
# An operand's shape and, if it is short enough to be a parameter, its bytes.
_Key = tuple[tuple[int, ...], bytes | None]

_LONGEST_PARAMETER = 16
_GRAPHS_KEPT = 32


def deferred(
    name: str, convert: Convert, operands: Sequence[Value | None], outputs: Sequence[Tensor]
) -> Sequence[Value]:
    """The results of a host operator that converts the layer for what each run brings."""
    # The operator must not hold the operands themselves, and through them the whole graph.
    fixed = [x if x is None or x.data is not None else x.type for x in operands]

    @lru_cache(_GRAPHS_KEPT)
    def build(*keys: _Key) -> Graph:
        arguments, given, remaining = [], [], iter(keys)
        for item in fixed:
            if isinstance(item, TensorType):
                shape, raw = next(remaining)
                arguments.append(Value(item.with_shape(shape)))
                item = arguments[-1] if raw is None else _baked(raw, arguments[-1].type)
            given.append(item)
        try:
            with collect_definitions() as definitions:
                results = convert(given)
        except ModelError as error:
            raise InputError(f"layer {name!r}: {error}") from error
        return replace(Graph.between(arguments, results), definitions=tuple(definitions))

    def run(host: Host, *arrays: Array) -> Sequence[Array]:
        return host.run(build(*map(_key, arrays)), arrays)

    passed = [x for x in operands if x is not None and x.data is None]
    return Python(run, tuple(map(open_type, outputs))).apply(passed).outputs


def open_type(tensor: Tensor) -> TensorType:
    """The rank that the file states, with sizes that a run will tell."""
    shape = tuple(fresh_symbol() for _ in tensor.table.shape)
    return TensorType(shape, tensor.dtype, tensor.quantization)


def _key(array: Array) -> _Key:
    short = is_integer(array.dtype) and array.itemsize >= 4 and array.size <= _LONGEST_PARAMETER
    return array.shape, array.tobytes() if short else None


def _baked(raw: bytes, type: TensorType) -> Value:
    return constant(np.frombuffer(raw, type.dtype).reshape([int(n) for n in type.shape]))
