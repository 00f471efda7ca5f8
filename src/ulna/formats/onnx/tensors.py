"""ONNX's element types, and the ways in which a file stores a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.onnx.external_data import external_path
from ulna.formats.onnx.messages import SparseTensorProto, TensorProto
from ulna.formats.onnx.protobuf import fixed, varints
from ulna.ir.conditions import require
from ulna.ir.types import BOOL, Array, DType, as_dtype
from ulna.limits import check_tensor, spend_memory

DTYPE_NAMES = dict(
    enumerate(
        (
            *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool"),
            *("float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
            *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4"),
            *("int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2"),
            *("float6_e2m3fn", "float6_e3m2fn"),
        ),
        start=1,
    )
)
# Sub-byte types are packed in a file. In memory each element takes the low bits of its own byte.
NARROW_BITS = {"uint2": 2, "int2": 2, "uint4": 4, "int4": 4, "float4_e2m1fn": 4}
NARROW_BITS |= {"float6_e2m3fn": 6, "float6_e3m2fn": 6}
EXTERNAL = 1


def dtype_of(code: int) -> DType:
    """The dtype for a `TensorProto.DataType`."""
    require(code > 0, f"{code} is no element type")
    name = DTYPE_NAMES.get(code, f"element type {code}")
    if code not in DTYPE_NAMES or name == "string":
        raise UnsupportedError(f"tensors of {name} are not supported")
    return as_dtype(name)


def code_of(dtype: DType) -> int:
    return next(code for code, name in DTYPE_NAMES.items() if name == dtype.name)


class TensorStore:
    """Decodes a model's tensors, including those in external data files.

    `files` has the contents of those files by name. One that it lacks is read and added. It is not
    mapped, since a mapped file that another program truncates kills the process.
    """

    def __init__(self, model_path: Path | None, files: dict[str, bytes] | None = None) -> None:
        self.model_path = model_path
        self.files = {} if files is None else files

    def dense(self, tensor: TensorProto) -> Array:
        dtype, size = dtype_of(tensor.data_type), _size(tensor.dims)
        raw = self._external(tensor) if tensor.data_location == EXTERNAL else tensor.raw_data
        bits = NARROW_BITS.get(dtype.name, 0) if dtype.kind == "V" else 0
        if bits == 6 and raw is None:
            bits = 0  # In `int32_data`, 6-bit elements are not packed.
        unit = np.dtype(np.uint8) if bits or dtype == BOOL else dtype
        flat: Any = _listed(tensor, unit) if raw is None else fixed(raw, unit)
        expected = -(-size * bits // 8) if bits else size
        if flat.size != expected:
            raise ModelError(
                f"the tensor {tensor.name!r} is {dtype}{list(tensor.dims)}, which takes "
                f"{expected * unit.itemsize} bytes, but it has {flat.nbytes}"
            )
        if bits:
            flat = unpack_bits(flat, bits)[:size].view(dtype)
        return np.reshape(flat != 0 if dtype == BOOL else flat, tensor.dims)

    def sparse(self, tensor: SparseTensorProto) -> Array:
        if tensor.values is None or tensor.indices is None:
            raise ModelError("a sparse tensor lacks its values or its indices")
        values, places = self.dense(tensor.values), self.dense(tensor.indices)
        spend_memory(_size(tensor.dims) * values.itemsize)
        result = np.zeros(_size(tensor.dims), values.dtype)
        try:
            target = result.reshape(tensor.dims) if places.ndim == 2 else result
            target[tuple(np.atleast_2d(places.T))] = values
        except (IndexError, TypeError, ValueError):
            raise ModelError(f"the indices of {tensor.values.name!r} do not fit it") from None
        return result.reshape(tensor.dims)

    def open_files(self, tensors: Iterable[TensorProto]) -> None:
        for tensor in tensors:
            if tensor.data_location == EXTERNAL:
                self._external(tensor)

    def _external(self, tensor: TensorProto) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        data = self._file(location)
        numbers = entries.get("offset", "0"), entries.get("length", "0")
        readable = all(text.isdecimal() and len(text) < 20 for text in numbers)
        require(readable, f"{tensor.name!r} has the offset and length {numbers}")
        offset, length = map(int, numbers)
        end = offset + length if length else len(data)
        require(offset <= end <= len(data), f"{tensor.name!r} runs past the end of {location!r}")
        return data[offset:end]

    def _file(self, location: str) -> memoryview:
        if location not in self.files:
            if self.model_path is None:
                raise ModelError(f"the model keeps data in {location!r}, so load it from a path")
            try:
                path = external_path(self.model_path, location)
                spend_memory(path.stat().st_size)
                self.files[location] = path.read_bytes()
            except (OSError, RuntimeError, ValueError) as error:
                raise ModelError(f"cannot read the external data {location!r}: {error}") from None
        return memoryview(self.files[location])


def _size(shape: Sequence[int]) -> int:
    check_tensor(shape, 1)
    return math.prod(shape)


def _listed(tensor: TensorProto, dtype: DType) -> Array:
    """Decode a typed field such as `int32_data`. Narrow floats are stored as bit patterns."""

    def joined(runs: Sequence[memoryview]) -> Any:
        return runs[0] if len(runs) == 1 else b"".join(runs)

    if dtype.name in ("float32", "complex64"):
        return fixed(joined(tensor.float_data), dtype)
    if dtype.name in ("float64", "complex128"):
        return fixed(joined(tensor.double_data), dtype)
    numbers = varints(joined(tensor.int32_data or tensor.int64_data or tensor.uint64_data))
    return numbers.astype(f"u{dtype.itemsize}").view(dtype)


def unpack_bits(packed: Array, bits: int) -> Array:
    """Unpack the `bits`-wide fields along the last axis into a byte each, lowest bits first."""
    if 8 % bits:
        digits = np.unpackbits(packed, -1, packed.shape[-1] * 8 // bits * bits, bitorder="little")
        fields = digits.reshape(*packed.shape[:-1], -1, bits)
        return np.packbits(fields, -1, bitorder="little")[..., 0]
    fields = np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)
