"""ONNX Runtime's Python interface, on Ulna: `import ulna.onnxruntime as ort`."""

from ulna.onnxruntime import capi
from ulna.onnxruntime.devices import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtEpDevice,
    OrtExecutionProviderDevicePolicy,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    OrtMemoryInfo,
    OrtMemType,
    get_ep_devices,
)
from ulna.onnxruntime.environment import *
from ulna.onnxruntime.metadata import ModelMetadata, NodeArg
from ulna.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from ulna.onnxruntime.session import InferenceSession
from ulna.onnxruntime.values import IOBinding, OrtValue

__version__ = get_version_string()  # noqa: F405
package_name = "onnxruntime"
SessionIOBinding = IOBinding
