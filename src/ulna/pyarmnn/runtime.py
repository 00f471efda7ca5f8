"""`Optimize`, which compiles a network, and `IRuntime`, which runs it."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from ulna.api import load
from ulna.errors import UlnaError
from ulna.ir.types import Array, TensorType
from ulna.pyarmnn.errors import ArmNNError
from ulna.pyarmnn.network import INetwork, SerializedNetwork
from ulna.pyarmnn.options import CreationOptions, IDeviceSpec, INetworkProperties, OptimizerOptions
from ulna.pyarmnn.parsers import parse_network
from ulna.pyarmnn.profiler import IProfiler
from ulna.pyarmnn.tensors import ConstTensor, Tensor, TensorInfo
from ulna.runtime import signature
from ulna.runtime.model import LayerOutput, Model
from ulna.tools.armnn.backends import choose_backends
from ulna.tools.error_mapping import reraise_as

# Outputs up to this total size are copied into the caller's tensors. That is faster than
# validating those tensors so that the model can write to them directly.
_MAX_COPIED_BYTES = 64 << 10


class IOptimizedNetwork:
    def __init__(self, model: Model, source: SerializedNetwork, debug: bool) -> None:
        self.model, self.debug = model, debug
        self.inputs = {source.inputs[info.name]: info for info in model.inputs}
        self.outputs = {source.outputs[info.name]: info for info in model.outputs}

    def SerializeToDot(self, fileName: str | os.PathLike[str]) -> None:
        from ulna.tools.inspection.drawing import draw_optimized, save_drawing

        try:
            save_drawing(draw_optimized(self.model), Path(fileName))
        except (OSError, UlnaError) as error:
            raise ArmNNError(f"Failed to write the dot file: {error}") from None


def Optimize(
    network: INetwork,
    backendPreferences: Iterable[str],
    deviceSpec: IDeviceSpec,
    options: OptimizerOptions | None = None,
) -> tuple[IOptimizedNetwork, tuple[str, ...]]:
    """Returns the compiled network, and a warning for each backend that is not available."""
    options = options or OptimizerOptions()
    with reraise_as(ArmNNError):
        backends, warnings = choose_backends(map(str, backendPreferences))
        source = network.parsed or parse_network(network.serialize(), {})[0]
        model = load(
            source.data, backends=backends, input_shapes=source.shapes, **options.load_options()
        )
    return IOptimizedNetwork(model, source, options.m_Debug), tuple(warnings)


class _LoadedNetwork:
    """One `LoadNetwork` of an optimized network. It has its own model state and profiler."""

    def __init__(self, network: IOptimizedNetwork, profiles: bool) -> None:
        self.network, self.model = network, network.model.clone()
        self.profiler = IProfiler(profiles)
        self.inputs = {
            number: (position, tuple(map(int, info.shape)))
            for position, (number, info) in enumerate(network.inputs.items())
        }
        self.outputs = {
            n: (info.name, (info.shape, info.dtype)) for n, info in network.outputs.items()
        }
        self.run: Callable[..., dict[str, Array]] = self.model.run
        if network.debug:
            self.run = partial(self.model.debug, _print_debug_line)
        infos = network.outputs.values()
        sizes = (
            x.dtype.itemsize * math.prod(n for n in x.shape if isinstance(n, int)) for x in infos
        )
        self.writes_in_place = not network.debug and sum(sizes) > _MAX_COPIED_BYTES
        # A fast path for programs that reuse their tensors: the latest call's tensors, whether the
        # call before had the same ones, and if so a run that is pre-bound to them. This is one
        # tuple so that a thread replaces all three atomically.
        self.latest: tuple[Sequence[object], bool, Callable[[], None] | None] = ([], False, None)

    def run_into(
        self, inputs: Sequence[tuple[int, ConstTensor]], outputs: Sequence[tuple[int, Tensor]]
    ) -> None:
        """Run, and fill `outputs`. A tensor may have any shape with the right element count."""
        if len(inputs) != len(self.inputs):
            raise ArmNNError(f"expected the inputs {list(self.inputs)}, got {len(inputs)}")
        arrays: list[Array | None] = [None] * len(inputs)
        for number, given in inputs:
            position, shape = self.inputs[number]
            arrays[position] = (
                given.array if given.shape_and_dtype[0] == shape else given.array.reshape(shape)
            )
        if self.profiler.enabled:
            results = self.profiler.profile.timed(self.run, self.model, *arrays)
        elif self.writes_in_place:
            results = self.model.run(*arrays, out=self.exact_outputs(outputs))
        else:
            results = self.run(*arrays)
        for number, tensor in outputs:
            name, shape_and_dtype = self.outputs[number]
            if (result := results[name]) is not tensor.array:
                tensor.array[...] = (
                    result
                    if tensor.shape_and_dtype == shape_and_dtype
                    else _reshaped_for(result, tensor)
                )

    def bind(
        self, inputs: Sequence[tuple[int, ConstTensor]], outputs: Sequence[tuple[int, Tensor]]
    ) -> Callable[[], None] | None:
        """A run pre-bound to these tensors; None unless all are given, with their exact shapes."""
        given = {n: x.array for n, x in inputs if x.shape_and_dtype[0] == self.inputs[n][1]}
        wanted = self.exact_outputs(outputs)
        has_all_outputs = len(wanted) == len(self.outputs) == len(outputs)
        if self.network.debug or len(given) != len(self.inputs) or not has_all_outputs:
            return None
        out = [wanted[name] for name, _ in self.outputs.values()]
        return self.model.bind(*(given[number] for number in self.inputs), out=out)

    def exact_outputs(self, tensors: Sequence[tuple[int, Tensor]]) -> dict[str, Array]:
        """The arrays, by output name, of the tensors that have the exact shape and dtype."""
        paired = ((*self.outputs[number], tensor) for number, tensor in tensors)
        return {
            name: tensor.array
            for name, shape_and_dtype, tensor in paired
            if tensor.shape_and_dtype == shape_and_dtype
        }


def _print_debug_line(output: LayerOutput) -> None:
    from ulna.tools.outputs.layer_dumps import debug_line

    print(debug_line(output.layer, output.slot, output.data))


class IRuntime:
    def __init__(self, options: CreationOptions | None = None) -> None:
        self._networks: dict[int, _LoadedNetwork] = {}
        self._numbers = itertools.count()

    def GetDeviceSpec(self) -> IDeviceSpec:
        return IDeviceSpec()

    def LoadNetwork(
        self, network: IOptimizedNetwork, networkProperties: INetworkProperties | None = None
    ) -> tuple[int, str]:
        number, properties = next(self._numbers), networkProperties or INetworkProperties()
        self._networks[number] = _LoadedNetwork(network, properties.m_ProfilingEnabled)
        return number, ""

    def UnloadNetwork(self, networkId: int) -> None:
        self._loaded(networkId).model.close()
        del self._networks[networkId]

    def GetProfiler(self, networkId: int) -> IProfiler:
        return self._loaded(networkId).profiler

    def GetInputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return _tensor_info(self._loaded(networkId).network.inputs, layerId, "input")

    def GetOutputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return _tensor_info(self._loaded(networkId).network.outputs, layerId, "output")

    def EnqueueWorkload(
        self,
        networkId: int,
        inputTensors: Sequence[tuple[int, ConstTensor]],
        outputTensors: Sequence[tuple[int, Tensor]],
    ) -> None:
        """Run, and fill the output tensors. As in Arm NN, only element counts must match."""
        loaded = self._networks.get(networkId) or self._loaded(networkId)
        tensors = [*inputTensors, *outputTensors]
        latest, was_repeated, bound = loaded.latest
        is_repeated = tensors == latest
        try:
            if is_repeated and bound and not loaded.profiler.enabled:
                bound()
                return
            loaded.run_into(inputTensors, outputTensors)
            if not is_repeated:
                loaded.latest = tensors, False, None
            elif not was_repeated:
                loaded.latest = tensors, True, loaded.bind(inputTensors, outputTensors)
        except KeyError as unknown:
            ids = f"the inputs are {list(loaded.inputs)} and the outputs {list(loaded.outputs)}"
            raise ArmNNError(f"No layer is associated with id {unknown}: {ids}") from None
        except (UlnaError, ValueError) as error:
            raise ArmNNError(str(error)) from None

    def _loaded(self, number: int) -> _LoadedNetwork:
        if number not in self._networks:
            raise ArmNNError(f"no network {number} is loaded; there are {list(self._networks)}")
        return self._networks[number]


def _reshaped_for(result: Array, tensor: Tensor) -> Array:
    if result.dtype != tensor.array.dtype:
        raise ArmNNError(f"an output is {result.dtype}, not {tensor.array.dtype}")
    return result.reshape(tensor.array.shape)


def _tensor_info(infos: Mapping[int, signature.TensorInfo], number: int, side: str) -> TensorInfo:
    if number not in infos:
        raise ArmNNError(f"No {side} layer is associated with id {number}; there are {list(infos)}")
    _, shape, dtype, quantization = infos[number]
    return TensorInfo.of(TensorType(tuple(map(int, shape)), dtype, quantization))
