"""What a quantized model may contain, according to where it will run."""

from __future__ import annotations

from typing import NamedTuple

from ulna.errors import InputError

# A tensor's width is its number of bits. This one stands for float32.
FLOAT = 32


class Target(NamedTuple):
    """`wider` lists the widths that a tensor may have in place of 8 bits.

    If `is_unsigned`, 8-bit activations are uint8.
    """

    wider: tuple[int, ...]
    is_unsigned: bool = False

    @property
    def is_integer_only(self) -> bool:
        return FLOAT not in self.wider


def find_target(name: str, suffix: str) -> Target:
    """The target `name`, for a file with `suffix`."""
    if name not in ("cpu", "ethos-u"):
        raise InputError(f"expected the target 'cpu' or 'ethos-u', but got {name!r}")
    if name == "ethos-u":
        return Target((16,))
    if suffix == ".onnx":
        # ONNX Runtime changes int8 to uint8 on x86, and fails at that in a file with 16-bit layers.
        return Target((16, FLOAT), is_unsigned=True)
    # LiteRT runs 16-bit layers on its reference kernels, which are slower than its float ones.
    return Target((FLOAT,) if suffix else (16, FLOAT))
