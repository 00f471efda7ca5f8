"""The exceptions, classes and functions that ONNX Runtime defines in its native extension."""

from ulna.onnxruntime.devices import *
from ulna.onnxruntime.environment import *
from ulna.onnxruntime.errors import *
from ulna.onnxruntime.metadata import *
from ulna.onnxruntime.options import *
