"""The module paths under which programs find ONNX Runtime's classes."""

from ulna.onnxruntime.capi import (
    _pybind_state,
    onnxruntime_inference_collection,
    onnxruntime_pybind11_state,
)
