"""ExecuteNetwork's tensor files: flat lists of numbers as text."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ulna.errors import InputError
from ulna.ir.types import BOOL, Array, DType, is_float, is_integer, limits
from ulna.tools.numpy_files import read_arrays

# Arm NN splits at blanks, commas and colons. The rest is what spreadsheets and `print` add.
_TOKEN = re.compile(r"""[^\s,:;|\[\]"']+""")
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?|nan)", re.I | re.ASCII)
_DECIMAL_COMMA = re.compile(r"\d,\d")
# An output file starts with its tensor's name and type, and may be read back as an input.
_HEADER = re.compile(r"\A.*, (?:B?Float\d+|Signed\d+|QA?[Ss]ymm[SU]?\d+|Boolean) : ")


def read_tensor(path: Path, name: str, shape: tuple[int, ...], dtype: DType) -> Array:
    """The file's numbers as the tensor `name`. They must fit its dtype and match its size."""
    if path.suffix == ".npy":
        return _from_numpy(path, name, shape, dtype)
    try:
        text = _HEADER.sub("", path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: see byte {error.start}") from None
    if is_float(dtype) and ";" in text and (comma := _DECIMAL_COMMA.search(text)):
        row = text.count("\n", 0, comma.start()) + 1
        raise InputError(f"{path}, line {row}: {comma[0]!r} may have a decimal comma; use a point")
    numbers = []
    for place, token in _tokens(text):
        try:
            numbers.append(_number(token, dtype))
        except ValueError as expected:
            raise InputError(f"{path}, {place}: expected {expected}, got {token!r:.40}") from None
    if len(numbers) != (count := math.prod(shape)):
        raise InputError(
            f"{path} has {len(numbers)} numbers, but {name!r} is {list(shape)} and needs {count}"
        )
    return np.array(numbers, dtype).reshape(shape)


def _from_numpy(path: Path, name: str, shape: tuple[int, ...], dtype: DType) -> Array:
    array = np.asarray(read_arrays(path))
    if array.dtype != dtype or array.shape not in (shape, (math.prod(shape),)):
        held = f"{array.dtype}{list(array.shape)}"
        raise InputError(f"{path} holds {held}, but {name!r} is {dtype}{list(shape)}")
    return array.reshape(shape)


def _tokens(text: str) -> Iterator[tuple[str, str]]:
    for row, line in enumerate(text.split("\n"), 1):
        for found in _TOKEN.finditer(line):
            yield f"line {row}, column {found.start() + 1}", found[0]


def _number(token: str, dtype: DType) -> float:
    """The token's value, or a `ValueError` that says what was expected."""
    if not _NUMBER.fullmatch(token):
        raise ValueError("a number")
    value = float(token)
    if is_integer(dtype) or dtype == BOOL:
        low, high = map(int, limits(dtype))
        # A float would lose the last digits of a 64-bit integer.
        exact = int(token) if token.lstrip("+-").isdigit() and value.is_integer() else value
        if not value.is_integer() or not low <= exact <= high:
            raise ValueError(f"a whole number from {low} to {high}")
        return int(exact)
    with np.errstate(over="ignore"):
        if math.isfinite(value) and np.isinf(dtype.type(value)):
            raise ValueError(f"a number that fits {dtype}")
    return value


def format_numbers(array: Array) -> str:
    """The elements as Arm NN prints them, each followed by a space."""
    pattern = "%d " if is_integer(array.dtype) or array.dtype == BOOL else "%f "
    return "".join(pattern % number for number in array.ravel().tolist())
