"""Another name for `onnxruntime_pybind11_state`."""

from ulna.onnxruntime.capi.onnxruntime_pybind11_state import *
