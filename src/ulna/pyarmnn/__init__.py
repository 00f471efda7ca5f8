"""PyArmNN's interface, on Ulna: `import ulna.pyarmnn as ann`."""

from ulna.pyarmnn.descriptors import (
    DESCRIPTORS,
    ConcatDescriptor,
    CreateDescriptorForConcatenation,
    PermutationVector,
    SplitterDescriptor,
)
from ulna.pyarmnn.enums import CONSTANTS
from ulna.pyarmnn.network import IConnectableLayer, IInputSlot, INetwork, IOutputSlot
from ulna.pyarmnn.options import (
    BackendId,
    BackendOption,
    BackendOptions,
    CreationOptions,
    IDeviceSpec,
    INetworkProperties,
    OptimizerOptions,
)
from ulna.pyarmnn.parsers import IDeserializer, IOnnxParser, ITfLiteParser, TfLiteParserOptions
from ulna.pyarmnn.profiler import IProfiler, ProfilerData, get_profiling_data
from ulna.pyarmnn.runtime import IOptimizedNetwork, IRuntime, Optimize
from ulna.pyarmnn.tensors import (
    ConstTensor,
    Tensor,
    TensorInfo,
    TensorShape,
    dequantize,
    make_input_tensors,
    make_output_tensors,
    quantize,
    workload_tensors_to_ndarray,
)

# The version number of Arm NN release 23.08, whose API this package implements.
ARMNN_VERSION = __version__ = "33.0.0"


def GetVersion() -> str:
    return ARMNN_VERSION


def GetMajorVersion() -> str:
    return ARMNN_VERSION.split(".")[0]


def GetMinorVersion() -> str:
    return ARMNN_VERSION.split(".")[1]


globals().update(CONSTANTS, **DESCRIPTORS)
