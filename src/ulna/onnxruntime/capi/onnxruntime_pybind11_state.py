"""The exceptions, and all else that is native code in ONNX Runtime."""

from ulna.onnxruntime.environment import *
from ulna.onnxruntime.errors import *
from ulna.onnxruntime.metadata import *
from ulna.onnxruntime.options import *
