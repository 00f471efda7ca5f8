"""What a model looks like from outside. It is cached, so a warm load need not read the file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ulna.ir.nodes import Layer
from ulna.ir.types import Array, DType, Quantization, TensorType
from ulna.runtime.program import Outline


class TensorInfo(NamedTuple):
    """An input or an output. A size that only a run can tell is given by its name or formula."""

    name: str
    shape: tuple[int | str, ...]
    dtype: DType
    quantization: Quantization | None

    @staticmethod
    def of(name: str, type: TensorType) -> TensorInfo:
        shape = tuple(dim if isinstance(dim, int) else str(dim) for dim in type.shape)
        return TensorInfo(name, shape, type.dtype, type.quantization)


class StateInfo(NamedTuple):
    name: str
    type: TensorType
    initial: Array
    # The last element of `initial` is a random key, of 64 bits.
    is_random: bool

    def reseeded(self) -> StateInfo:
        if not self.is_random:
            return self
        initial = self.initial.copy()
        initial[-1] = int.from_bytes(os.urandom(8))
        return self._replace(initial=initial)


class Signature(NamedTuple):
    """`external` has the digest of each file beside the model that holds some of its data.

    `unranked` names the inputs that may have any rank. With `dim_names_are_hints`, input axes that
    have one name may still differ in size.
    """

    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    states: tuple[StateInfo, ...]
    layers: tuple[Layer, ...]
    default_shapes: Mapping[str, tuple[int, ...]]
    metadata: Mapping[str, Any]
    outline: Outline
    external: Mapping[str, str]
    unranked: tuple[str, ...]
    dim_names_are_hints: bool
    inputs_by_layer: Mapping[int, tuple[str, ...]]
