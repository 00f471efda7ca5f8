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
from ulna.pyarmnn.network import INetwork, Source
from ulna.pyarmnn.options import CreationOptions, IDeviceSpec, INetworkProperties, OptimizerOptions
from ulna.pyarmnn.parsers import source_of
from ulna.pyarmnn.profiler import IProfiler
from ulna.pyarmnn.tensors import ConstTensor, Tensor, TensorInfo
from ulna.runtime import signature
from ulna.runtime.model import LayerOutput, Model
from ulna.tools.armnn.backends import choose_backends
from ulna.tools.raising import raising

# Bytes of outputs that take less time to copy than the caller's memory takes to check.
_QUICKER_TO_COPY = 64 << 10


class IOptimizedNetwork:
    def __init__(self, model: Model, source: Source, debug: bool) -> None:
        self.model, self.debug = model, debug
        self.inputs = {source.inputs[info.name]: info for info in model.inputs}
        self.outputs = {source.outputs[info.name]: info for info in model.outputs}

    def SerializeToDot(self, fileName: str | os.PathLike[str]) -> None:
        from ulna.tools.drawing import draw_optimized, save_drawing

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
    """The compiled network, and a warning for each backend that is not here."""
    options = options or OptimizerOptions()
    with raising(ArmNNError):
        backends, warnings = choose_backends(map(str, backendPreferences))
        source = network.parsed or source_of(network.as_file(), {})[0]
        model = load(
            source.data, backends=backends, input_shapes=source.shapes, **options.for_ulna()
        )
    return IOptimizedNetwork(model, source, options.m_Debug), tuple(warnings)


class _Loaded:
    """One use of an optimized network, with a state and a profiler of its own."""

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
        ends = network.outputs.values()
        sizes = (
            x.dtype.itemsize * math.prod(n for n in x.shape if isinstance(n, int)) for x in ends
        )
        self.writes_in_place = not network.debug and sum(sizes) > _QUICKER_TO_COPY
        # The latest call's tensors, whether they had come before, and a quicker way to run on them.
        # Threads replace the three together.
        self.latest: tuple[Sequence[object], bool, Callable[[], None] | None] = ([], False, None)

    def fill(
        self, inputs: Sequence[tuple[int, ConstTensor]], outputs: Sequence[tuple[int, Tensor]]
    ) -> None:
        """Run on tensors of any shapes whose sizes fit."""
        if len(inputs) != len(self.inputs):
            raise ArmNNError(f"expected the inputs {list(self.inputs)}, got {len(inputs)}")
        arrays: list[Array | None] = [None] * len(inputs)
        for number, given in inputs:
            position, shape = self.inputs[number]
            arrays[position] = given.array if given.form[0] == shape else given.array.reshape(shape)
        if self.profiler.enabled:
            results = self.profiler.profile.timed(self.run, self.model, *arrays)
        elif self.writes_in_place:
            results = self.model.run(*arrays, out=self.fitting(outputs))
        else:
            results = self.run(*arrays)
        for number, tensor in outputs:
            name, form = self.outputs[number]
            if (result := results[name]) is not tensor.array:
                tensor.array[...] = result if tensor.form == form else _fitted(result, tensor)

    def bind(
        self, inputs: Sequence[tuple[int, ConstTensor]], outputs: Sequence[tuple[int, Tensor]]
    ) -> Callable[[], None] | None:
        """Only for tensors that have the very shapes of the inputs, and of all the outputs."""
        given = {n: x.array for n, x in inputs if x.form[0] == self.inputs[n][1]}
        wanted = self.fitting(outputs)
        has_all_outputs = len(wanted) == len(self.outputs) == len(outputs)
        if self.network.debug or len(given) != len(self.inputs) or not has_all_outputs:
            return None
        out = [wanted[name] for name, _ in self.outputs.values()]
        return self.model.bind(*(given[number] for number in self.inputs), out=out)

    def fitting(self, tensors: Sequence[tuple[int, Tensor]]) -> dict[str, Array]:
        """The memory of those tensors that have their outputs' very shapes."""
        ends = ((*self.outputs[number], tensor) for number, tensor in tensors)
        return {name: tensor.array for name, form, tensor in ends if tensor.form == form}


def _print_debug_line(output: LayerOutput) -> None:
    from ulna.tools.dumps import debug_line

    print(debug_line(output.layer, output.slot, output.data))


class IRuntime:
    def __init__(self, options: CreationOptions | None = None) -> None:
        self._networks: dict[int, _Loaded] = {}
        self._numbers = itertools.count()

    def GetDeviceSpec(self) -> IDeviceSpec:
        return IDeviceSpec()

    def LoadNetwork(
        self, network: IOptimizedNetwork, networkProperties: INetworkProperties | None = None
    ) -> tuple[int, str]:
        number, properties = next(self._numbers), networkProperties or INetworkProperties()
        self._networks[number] = _Loaded(network, properties.m_ProfilingEnabled)
        return number, ""

    def UnloadNetwork(self, networkId: int) -> None:
        self._loaded(networkId).model.close()
        del self._networks[networkId]

    def GetProfiler(self, networkId: int) -> IProfiler:
        return self._loaded(networkId).profiler

    def GetInputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return _describe(self._loaded(networkId).network.inputs, layerId, "input")

    def GetOutputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return _describe(self._loaded(networkId).network.outputs, layerId, "output")

    def EnqueueWorkload(
        self,
        networkId: int,
        inputTensors: Sequence[tuple[int, ConstTensor]],
        outputTensors: Sequence[tuple[int, Tensor]],
    ) -> None:
        """Run, and fill the output tensors. As in Arm NN, only a tensor's size must fit."""
        loaded = self._networks.get(networkId) or self._loaded(networkId)
        tensors = [*inputTensors, *outputTensors]
        latest, was_repeated, bound = loaded.latest
        is_repeated = tensors == latest
        try:
            if is_repeated and bound and not loaded.profiler.enabled:
                bound()
                return
            loaded.fill(inputTensors, outputTensors)
            if not is_repeated:
                loaded.latest = tensors, False, None
            elif not was_repeated:
                loaded.latest = tensors, True, loaded.bind(inputTensors, outputTensors)
        except KeyError as unknown:
            ids = f"the inputs are {list(loaded.inputs)} and the outputs {list(loaded.outputs)}"
            raise ArmNNError(f"No layer is associated with id {unknown}: {ids}") from None
        except (UlnaError, ValueError) as error:
            raise ArmNNError(str(error)) from None

    def _loaded(self, number: int) -> _Loaded:
        if number not in self._networks:
            raise ArmNNError(f"no network {number} is loaded; there are {list(self._networks)}")
        return self._networks[number]


def _fitted(result: Array, tensor: Tensor) -> Array:
    if result.dtype != tensor.array.dtype:
        raise ArmNNError(f"an output is {result.dtype}, not {tensor.array.dtype}")
    return result.reshape(tensor.array.shape)


def _describe(ends: Mapping[int, signature.TensorInfo], number: int, side: str) -> TensorInfo:
    if number not in ends:
        raise ArmNNError(f"No {side} layer is associated with id {number}; there are {list(ends)}")
    _, shape, dtype, quantization = ends[number]
    return TensorInfo.of(TensorType(tuple(map(int, shape)), dtype, quantization))
