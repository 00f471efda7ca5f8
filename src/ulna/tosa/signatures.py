"""The type combinations that each TOSA operator allows, and the profile and extension of each."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import Any

from ulna.errors import ModelError

_FLOATS = "FP16 FP32 BF16"
_INTEGERS = "INT8 INT16 INT32"
_ELEMENTS = f"BOOL* {_INTEGERS} {_FLOATS}"
_CONVOLUTIONS = "CONV2D CONV3D DEPTHWISE_CONV2D TRANSPOSE_CONV2D"
# Each row has operators, the types of their operands and then of their results, and the types that
# T may stand for. A * after one of those means that both profiles allow it, and a + that it needs
# the int16 extension.
_ROWS = (
    ("ARGMAX", "T INT32", f"INT8 INT16+ {_FLOATS}"),
    ("AVG_POOL2D", "T T T T", f"INT8 INT16+ {_FLOATS}"),
    ("MAX_POOL2D CLAMP", "T T", f"INT8 INT16+ {_FLOATS}"),
    (_CONVOLUTIONS, "T T T T T T", _FLOATS),
    (_CONVOLUTIONS, "INT8 T INT32 INT8 T INT32", "INT8 INT4"),
    (_CONVOLUTIONS, "INT16 T INT48 INT16 T INT48", "INT8"),
    ("MATMUL", "T T T T FP32", _FLOATS),
    ("MATMUL", "T T T T T", "FP16"),
    ("MATMUL", "T T T T INT32", "INT8"),
    ("MATMUL", "T T T T INT48", "INT16"),
    ("FFT2D", "T T T T", "FP32"),
    ("RFFT2D", "T T T", "FP32"),
    ("ERF SIGMOID TANH CEIL COS EXP FLOOR LOG RECIPROCAL RSQRT SIN", "T T", _FLOATS),
    ("ADD SUB", "T T T", f"INT32* {_FLOATS}"),
    ("ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR", "T T T", _INTEGERS),
    ("LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT", "T T T", "INT8* INT16* INT32*"),
    ("INTDIV", "T T T", "INT32*"),
    ("LOGICAL_AND LOGICAL_OR LOGICAL_XOR", "T T T", "BOOL*"),
    ("LOGICAL_NOT REDUCE_ALL REDUCE_ANY", "T T", "BOOL*"),
    ("MAXIMUM MINIMUM", "T T T", f"INT32 {_FLOATS}"),
    ("MUL", "T T INT8 INT32", "INT8 INT16 INT32*"),
    ("MUL", "T T INT8 T", _FLOATS),
    ("POW", "T T T", _FLOATS),
    ("TABLE", "T T T", "INT8"),
    ("TABLE", "T T INT32", "INT16+"),
    ("ABS REDUCE_SUM", "T T", f"INT32 {_FLOATS}"),
    ("BITWISE_NOT", "T T", _INTEGERS),
    ("CLZ", "T T", "INT32"),
    ("NEGATE", "T T T T", f"{_INTEGERS} {_FLOATS}"),
    ("SELECT", "BOOL T T T", _ELEMENTS),
    ("EQUAL GREATER GREATER_EQUAL", "T T BOOL", f"INT32 {_FLOATS}"),
    ("REDUCE_MAX REDUCE_MIN", "T T", f"{_INTEGERS} {_FLOATS}"),
    ("REDUCE_PRODUCT", "T T", _FLOATS),
    ("CONCAT", "T", f"BOOL* INT8 INT16+ INT32 {_FLOATS}"),
    ("PAD", "T SHAPE T T", _ELEMENTS),
    ("RESHAPE TILE", "T SHAPE T", _ELEMENTS),
    ("REVERSE TRANSPOSE", "T T", _ELEMENTS),
    ("SLICE", "T SHAPE SHAPE T", _ELEMENTS),
    ("GATHER", "T INT32 T", _ELEMENTS),
    ("SCATTER", "T INT32 T T", _ELEMENTS),
    ("RESIZE", "T SHAPE SHAPE SHAPE T", f"INT8 INT16+ {_FLOATS}"),
    ("RESIZE", "T SHAPE SHAPE SHAPE INT32", "INT8"),
    ("RESIZE", "T SHAPE SHAPE SHAPE INT48", "INT16"),
    ("CAST", "BOOL T", _INTEGERS),
    ("CAST", "INT8 T", f"BOOL INT16 INT32 {_FLOATS}"),
    ("CAST", "INT16 T", f"BOOL INT8 INT32 {_FLOATS}"),
    ("CAST", "INT32 T", f"BOOL INT8 INT16 {_FLOATS}"),
    ("CAST", "FP16 T", f"{_INTEGERS} FP32"),
    ("CAST", "BF16 T", f"{_INTEGERS} FP32"),
    ("CAST", "FP32 T", f"{_INTEGERS} FP16 BF16"),
    *(
        ("RESCALE", f"{source} {multiplier} INT8 {source} T T", _INTEGERS)
        for source in ("INT8", "INT16", "INT32", "INT48")
        for multiplier in ("INT16", "INT32")
    ),
    ("IDENTITY", "T T", f"BOOL* INT4 INT8* INT16* INT32* INT48 {_FLOATS}"),
    ("VARIABLE_READ VARIABLE_WRITE", "T T", "INT8 FP16 FP32"),
)
_EXTENSIONS = {
    "INT4": "int4",
    "INT48": "int16",
    "BF16": "bf16",
    "FFT2D": "fft",
    "RFFT2D": "fft",
    "VARIABLE_READ": "variable",
    "VARIABLE_WRITE": "variable",
}
_PROFILES = ("pro_int", "pro_fp")


def _needs(kind: str, types: Sequence[str], choice: str) -> frozenset[str]:
    needs = {_EXTENSIONS[name] for name in (kind, *types) if name in _EXTENSIONS}
    if not choice.endswith("*"):
        needs.add(_PROFILES[any(name in _FLOATS.split() for name in types)])
    return frozenset(needs | {"int16"} if choice.endswith("+") else needs)


_SIGNATURES = {
    (kind, *types): _needs(kind, types, choice)
    for kinds, pattern, choices in _ROWS
    for choice in choices.split()
    for types in [[choice.rstrip("*+") if name == "T" else name for name in pattern.split()]]
    for kind in kinds.split()
}


def needs_of(
    kind: str, operands: Sequence[str], results: Sequence[str], attributes: Any
) -> frozenset[str]:
    """The profile and extensions that an operator needs on these types.

    Raises `ModelError` if TOSA does not allow the combination.
    """
    if kind in ("COND_IF", "WHILE_LOOP"):
        return frozenset({"controlflow"})
    types = {*operands, *results} if kind == "CONCAT" else (*operands, *results)
    needs = _SIGNATURES.get((kind, *types))
    if needs is None or len(results) != (2 if "FFT" in kind else 1):
        raise ModelError(f"TOSA has no {kind} from {list(operands)} to {list(results)}")
    if kind == "RESCALE" and attributes.rounding_mode == "DOUBLE_ROUND":
        return needs | {"doubleround"}
    return needs


def sorted_needs(needs: Set[str]) -> dict[str, list[str]]:
    """Split a set of needs into the `profiles` and `extensions` of a graph's metadata."""
    profiles = [name for name in _PROFILES if name in needs] or [_PROFILES[0]]
    return {"profiles": profiles, "extensions": sorted(needs - set(_PROFILES))}
