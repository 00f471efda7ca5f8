"""Limits on what a model may ask for, checked before the time or the memory is spent.

Each limit is read from the environment on import, and its `value` may be set at any time.
"""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from ulna.errors import InputError, ModelError, UlnaError, UnsupportedError
from ulna.signals import stop_if_abandoned
from ulna.system import usable_memory


class Limit:
    def __init__(self, variable: str, unit: str, default: int) -> None:
        text = os.environ.get(variable) or str(default)
        if not text.isdecimal():
            raise InputError(f"{variable}: expected a whole number, but got {text!r}")
        self.variable, self.unit, self.value = variable, unit, int(text)

    def check(self, amount: int, what: str) -> None:
        """Raise if `amount` is over the limit. `what` starts the message, as in "the model has"."""
        if amount > self.value:
            raise UnsupportedError(
                f"{what} {amount:,} {self.unit}, and the limit is {self.value:,} ({self.variable})"
            )

    def spend(self, amount: int, what: str) -> None:
        """Add `amount` to the total of the enclosing `bounded` block, and `check` that total."""
        stop_if_abandoned()
        if (spent := _spent.get()) is not None:
            spent[self] = amount = spent[self] + amount
        if amount > self.value:
            self.check(amount, f"{what} at least")


RANK = Limit("ULNA_MAX_RANK", "axes", 32)
# A tensor that is fused away takes no memory, but its indices must still fit in 64 bits.
TENSOR_BYTES = Limit("ULNA_MAX_TENSOR_BYTES", "bytes", 1 << 48)
# Functions and subgraphs that call each other can describe any number of layers in a small file.
LAYERS = Limit("ULNA_MAX_LAYERS", "layers", 200_000)
NESTING = Limit("ULNA_MAX_NESTING", "levels", 32)
OPERANDS = Limit("ULNA_MAX_OPERANDS", "tensors", 16_384)
UNROLLED = Limit("ULNA_MAX_UNROLLED", "copies of a layer", 4096)
NODES = Limit("ULNA_MAX_NODES", "nodes", 2_000_000)
# Many FlatBuffers tables can share one long name or list, so a small file can decode to a lot.
DESCRIPTION_BYTES = Limit("ULNA_MAX_DESCRIPTION_BYTES", "bytes", 1 << 29)
TABLE_ELEMENTS = Limit("ULNA_MAX_TABLE_ELEMENTS", "elements", 1 << 24)
MEMORY_BYTES = Limit("ULNA_MEMORY_BYTES", "bytes", usable_memory())

_spent: ContextVar[Counter[Limit] | None] = ContextVar("spent", default=None)


def check_tensor(shape: Sequence[object], itemsize: int) -> None:
    """Check a rank and size. Empty and dynamic axes count as 1: the rest still need strides."""
    size = itemsize
    for dim in shape[: RANK.value]:
        if isinstance(dim, int) and dim:
            if dim < 0:
                raise ModelError(f"the shape {list(shape[: RANK.value])} has a negative size")
            size *= dim
    if len(shape) > RANK.value or size > TENSOR_BYTES.value:
        RANK.check(len(shape), "a tensor has")
        TENSOR_BYTES.check(size, f"a tensor of {list(shape)} has")


def check_array(shape: Sequence[int], itemsize: int) -> None:
    """Check a tensor that is about to be allocated, and that the file does not store in full."""
    check_tensor(shape, itemsize)
    MEMORY_BYTES.check(math.prod(shape) * itemsize, f"a tensor of {list(shape)} needs")


def spend_memory(size: int) -> None:
    """Count bytes that loading allocates and keeps, beyond those that the file stores."""
    MEMORY_BYTES.spend(size, "the model's constants grow to")


def check_table(*shape: int) -> None:
    """Check the size of a table that loading is about to compute from an operator's attributes."""
    TABLE_ELEMENTS.check(math.prod(shape), "its parameters call for a table of")


def out_of_memory(error: MemoryError) -> UnsupportedError:
    return UnsupportedError(f"there is not enough memory for the model. {error}".strip())


@contextmanager
def bounded(activity: str) -> Iterator[None]:
    """Add up what the block spends against each limit, and raise its failures as `UlnaError`s."""
    token = _spent.set(Counter())
    try:
        yield
    except UlnaError:
        raise
    except MemoryError as error:
        raise out_of_memory(error) from error
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise ModelError(f"{activity} met something unforeseen: {problem}") from error
    finally:
        _spent.reset(token)
