"""Ulna: a neural-network inference engine that compiles models to vector code at load time."""

import importlib
from typing import TYPE_CHECKING, Any

from ulna.errors import InputError, ModelError, UlnaError, UnsupportedError

if TYPE_CHECKING:
    from ulna.api import compile as compile
    from ulna.api import load as load
    from ulna.api import read as read
    from ulna.api import write as write
    from ulna.arrays import dequantize as dequantize
    from ulna.arrays import quantize as quantize
    from ulna.backends.registry import available_backends as available_backends
    from ulna.backends.registry import register_backend as register_backend
    from ulna.builder import Builder as Builder
    from ulna.builder import walk as walk
    from ulna.formats.tflite.custom import register_custom_operator as register_custom_operator
    from ulna.ir.graph import Graph as Graph
    from ulna.ir.nodes import Value as Value
    from ulna.ir.types import Quantization as Quantization
    from ulna.ir.types import TensorType as TensorType
    from ulna.memory.external import map_memory as map_memory
    from ulna.ops.recurrent import Gate as Gate
    from ulna.runtime.model import Model as Model

# Each name's module, which is imported when the name is first used.
_HOMES = {
    "Builder": "ulna.builder",
    "Gate": "ulna.ops.recurrent",
    "Graph": "ulna.ir.graph",
    "Model": "ulna.runtime.model",
    "Quantization": "ulna.ir.types",
    "TensorType": "ulna.ir.types",
    "Value": "ulna.ir.nodes",
    "available_backends": "ulna.backends.registry",
    "compile": "ulna.api",
    "dequantize": "ulna.arrays",
    "load": "ulna.api",
    "map_memory": "ulna.memory.external",
    "quantize": "ulna.arrays",
    "read": "ulna.api",
    "register_backend": "ulna.backends.registry",
    "register_custom_operator": "ulna.formats.tflite.custom",
    "walk": "ulna.builder",
    "write": "ulna.api",
}
__all__ = ["InputError", "ModelError", "UlnaError", "UnsupportedError"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ulna' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
