"""Custom operators that a user defines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ulna.errors import InputError, ModelError
from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.deferred import dynamic_type
from ulna.formats.tflite.flexbuffers import NamedOptions
from ulna.formats.tflite.operators import CUSTOM
from ulna.formats.tflite.registry import REGISTERED, Converter
from ulna.ir.dims import Dim
from ulna.ir.nodes import Value, as_tuple
from ulna.ir.types import Array, TensorType
from ulna.ops.host import Host, Python
from ulna.ops.movement import as_dims


@dataclass(frozen=True)
class CustomLayer:
    """One instance of a custom operator: its raw options, and its declared output types."""

    raw_options: bytes
    outputs: tuple[TensorType, ...]

    @cached_property
    def options(self) -> dict[str, Any]:
        """The options, if they are a FlexBuffers map, as the converter writes them."""
        return dict(NamedOptions.decode(self.raw_options))


def register_custom_operator(
    name: str,
    *,
    decompose: Callable[..., Value | Sequence[Value]] | None = None,
    compute: Callable[..., Any] | None = None,
    shapes: Callable[..., Sequence[Sequence[Dim]]] | None = None,
) -> None:
    """Implement the TFLite custom operator `name`. Pass either `decompose` or `compute`.

    `decompose(layer, *values)` builds the outputs from Ulna's own operators, which are compiled
    with the rest of the model. `compute(layer, *arrays)` computes the outputs with NumPy on every
    run. With `compute`, `shapes(layer, *input_shapes)` may return the output shapes; otherwise they
    are dynamic. `layer` is a `CustomLayer`, and an omitted operand is None.
    """
    if not isinstance(name, str) or name in CUSTOM:
        raise InputError(f"expected the name of an operator that Ulna lacks, got {name!r}")
    if callable(decompose) == callable(compute) or (decompose and shapes):
        raise InputError("expected either a function `decompose`, or `compute` and its `shapes`")

    def convert(context: OperatorContext, *operands: Value | None) -> Sequence[Value]:
        context.scope.file.cacheable = False
        stated = tuple(TensorType(x.shape, x.dtype, x.quantization) for x in context.outputs)
        layer = CustomLayer(context.custom_options, stated)
        if decompose:
            results = as_tuple(decompose(layer, *operands))
            if not all(isinstance(result, Value) for result in results):
                raise ModelError(f"`decompose` must give values, and gave {results}")
            return results
        types = tuple(map(dynamic_type, context.outputs))
        if shapes:
            output_shapes = shapes(layer, *(x and x.shape for x in operands))
            types = tuple(
                t.with_shape(as_dims(s)) for t, s in zip(types, output_shapes, strict=True)
            )
        assert compute is not None
        function = _on_arrays(compute, layer, [x is not None for x in operands])
        return Python(function, types).apply([x for x in operands if x]).outputs

    REGISTERED[name] = Converter(convert, allows_omitted=True)


def _on_arrays(
    compute: Callable[..., Any], layer: CustomLayer, present: Sequence[bool]
) -> Callable[..., Sequence[Array]]:
    def run(host: Host, *arrays: Array) -> Sequence[Array]:
        given = iter(arrays)
        results = compute(layer, *(next(given) if is_there else None for is_there in present))
        return [np.asarray(result) for result in as_tuple(results)]

    return run
