"""The classes that ONNX Runtime defines in its Python module of this name."""

from ulna.onnxruntime.devices import OrtDevice
from ulna.onnxruntime.session import InferenceSession
from ulna.onnxruntime.values import IOBinding, OrtValue

Session = InferenceSession
