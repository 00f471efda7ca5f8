"""The classes that are Python in ONNX Runtime."""

from ulna.onnxruntime.session import InferenceSession
from ulna.onnxruntime.values import IOBinding, OrtValue

Session = InferenceSession
