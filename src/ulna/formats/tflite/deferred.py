"""Converts a layer at run time, when a parameter such as its axis is not a constant."""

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

ConvertLayer = Callable[[Sequence[Value | None]], Sequence[Value]]
# An operand's part of the cache key: its shape, and its bytes if it may be a parameter.
_Key = tuple[tuple[int, ...], bytes | None]

_LONGEST_PARAMETER = 16
_GRAPHS_KEPT = 32


def deferred(
    name: str, convert: ConvertLayer, operands: Sequence[Value | None], outputs: Sequence[Tensor]
) -> Sequence[Value]:
    """The outputs of a host operator that converts the layer for each run's actual operands.

    Short integer operands become constants. The resulting graphs are cached by those constants
    and by the operands' shapes.
    """
    # Keep only the types of computed operands: the values would keep the whole graph alive.
    fixed = [x if x is None or x.data is not None else x.type for x in operands]

    @lru_cache(_GRAPHS_KEPT)
    def build(*keys: _Key) -> Graph:
        arguments, given, remaining = [], [], iter(keys)
        for item in fixed:
            if isinstance(item, TensorType):
                shape, raw = next(remaining)
                arguments.append(Value(item.with_shape(shape)))
                item = arguments[-1] if raw is None else _as_constant(raw, arguments[-1].type)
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
    return Python(run, tuple(map(dynamic_type, outputs))).apply(passed).outputs


def dynamic_type(tensor: Tensor) -> TensorType:
    """The tensor's declared type and rank, with a new symbol for each dimension."""
    shape = tuple(fresh_symbol() for _ in tensor.table.shape)
    return TensorType(shape, tensor.dtype, tensor.quantization)


def _key(array: Array) -> _Key:
    short = is_integer(array.dtype) and array.itemsize >= 4 and array.size <= _LONGEST_PARAMETER
    return array.shape, array.tobytes() if short else None


def _as_constant(raw: bytes, type: TensorType) -> Value:
    return constant(np.frombuffer(raw, type.dtype).reshape([int(n) for n in type.shape]))
