"""What a form is shown: one use of an operator, on tensors that are already in stored form."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from ulna.ir.dims import Dim, product
from ulna.ir.nodes import Op, Value
from ulna.ir.types import FLOAT32, DType, Quantization, TensorType
from ulna.ops.quantized import Recenter
from ulna.ops.reduction import Reduce
from ulna.options import Rounding
from ulna.passes.quantization.scaling import dtype_span, sum_dtype

OpT_co = TypeVar("OpT_co", bound=Op, covariant=True)


class StoredTensor(NamedTuple):
    """A tensor as it is in memory, and how to read it, if it is quantized."""

    value: Value
    quantization: Quantization | None

    @property
    def type(self) -> TensorType:
        return TensorType(self.value.shape, self.value.dtype, self.quantization)

    @property
    def scale(self) -> Any:
        assert self.quantization
        return self.quantization.scale

    @property
    def zero(self) -> Any:
        assert self.quantization
        return self.quantization.zero_point

    def centred(self, dtype: DType = FLOAT32) -> Value:
        """`stored - zero_point`, of a tensor that is quantized as a whole."""
        return Recenter(dtype, -self.zero)(self.value)

    def summed(self, axes: tuple[int, ...]) -> tuple[Value, Dim]:
        """The sum of `stored - zero_point` over `axes`, and how many terms it has."""
        count = product(self.value.shape[axis] for axis in axes)
        return Reduce("add", axes)(
            self.centred(sum_dtype(dtype_span(self.value.dtype), count))
        ), count


def is_8_or_16_bit(quantization: Quantization | None) -> bool:
    """Whether this is one scale, not zero, over integers of up to 16 bits."""
    if quantization is None or quantization.axis is not None:
        return False
    return quantization.dtype.itemsize <= 2 and bool(quantization.scale)


@dataclass(frozen=True)
class Site(Generic[OpT_co]):
    op: OpT_co
    operands: Sequence[StoredTensor]
    results: Sequence[TensorType]
    rounding: Rounding

    @property
    def target(self) -> Quantization:
        """How the first result is quantized."""
        quantization = self.results[0].quantization
        assert quantization
        return quantization

    @property
    def is_8_or_16_bit(self) -> bool:
        """Whether the operands and the first result all are."""
        operands = all(is_8_or_16_bit(x.quantization) for x in self.operands)
        return operands and is_8_or_16_bit(self.results[0].quantization)


Lowered: TypeAlias = "Value | Sequence[Value] | None"
# Gives the stored results, or None to leave the site to the next form.
Lowering: TypeAlias = "Callable[[Site[Any]], Lowered]"
Lowerings: TypeAlias = "Mapping[type[Op], Lowering]"
