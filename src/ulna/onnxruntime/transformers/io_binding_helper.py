"""Conversions between ONNX Runtime's type names, such as `tensor(float)`, and other libraries'."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from ulna.formats.onnx.tensors import DTYPE_NAMES, code_of
from ulna.ir.types import DType, as_dtype
from ulna.onnxruntime.errors import UsageError
from ulna.onnxruntime.metadata import type_name


def _dtype(ort_type: str) -> DType:
    for dtype in (as_dtype(name) for name in DTYPE_NAMES.values() if name != "string"):
        if type_name(dtype) == ort_type:
            return dtype
    raise UsageError(f"{ort_type} is not a type of numeric tensors")


class TypeHelper:
    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return code_of(_dtype(ort_type))

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return _dtype(ort_type).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(_dtype(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return getattr(importlib.import_module("torch"), np.dtype(numpy_type).name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return as_dtype(str(torch_type).removeprefix("torch.")).type
