"""`InferenceSession`."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ulna.api import load
from ulna.errors import InputError, ModelError, UlnaError, UnsupportedError
from ulna.files import replacing
from ulna.ir.types import Array, DType
from ulna.onnxruntime import errors
from ulna.onnxruntime.environment import CPU_PROVIDER
from ulna.onnxruntime.metadata import ModelMetadata, NodeArg, type_name
from ulna.onnxruntime.options import (
    ProviderOptions,
    Providers,
    RunOptions,
    SessionOptions,
    cpu_provider_options,
    load_options,
)
from ulna.onnxruntime.values import IOBinding, OrtValue
from ulna.runtime.model import Model

_KEPT_SHAPES = 16


class InferenceSession:
    """Its own attributes have mangled names, so that those of a subclass cannot clash."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        self.__source = source = path_or_bytes
        self._model_path = None if isinstance(source, bytes) else os.fspath(source)
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = options = sess_options or SessionOptions()
        self.__load(providers, provider_options)
        if options.enable_profiling:
            warnings.warn("no profile is written; use session.ulna_model.profile", stacklevel=2)
        if options.optimized_model_filepath:
            # Programs load this file next time. Ulna's own work is in its cache.
            content = _content(source)
            with replacing(Path(options.optimized_model_filepath)) as file:
                file.write(content)

    def __load(self, providers: Providers, provider_options: ProviderOptions) -> None:
        self.__provider = cpu_provider_options(providers, provider_options)
        options = load_options(self._sess_options, self.__provider)
        self.ulna_model = model = _load(self.__source, options)
        self.__run = model.run
        self.__at_shapes = lru_cache(_KEPT_SHAPES)(partial(_load, self.__source, options))
        metadata, fixed = model.metadata, self._sess_options.free_dimensions
        self.__inputs = [NodeArg.of(info, metadata, fixed) for info in model.inputs]
        self.__outputs = [NodeArg.of(info, metadata, fixed) for info in model.outputs]
        self.__optional = [
            NodeArg(name, type_name(dtype), metadata["declared_shapes"][name] or ())
            for name, dtype in metadata["optional_inputs"].items()
        ]
        self.__dtypes = {x.name: x.dtype for x in model.inputs} | metadata["optional_inputs"]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        if run_options is not None and run_options.terminate:
            raise errors.Fail.because("Exiting due to terminate flag being set to true.")
        try:
            outputs = self.__run(input_feed)
        except UlnaError:
            outputs = self.__run_converted(input_feed)
        if not output_names:
            return [*outputs.values()]
        try:
            return [outputs[name] for name in output_names]
        except KeyError as unknown:
            raise errors.InvalidArgument.because(f"Invalid output name:{unknown.args[0]}") from None

    def __run_converted(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """For what only ONNX Runtime takes, and to raise its exception for what neither does."""
        given = {name: value for name, value in feed.items() if value is not None}
        if missing := [arg.name for arg in self.__inputs if arg.name not in given]:
            raise errors.UsageError(
                f"Required inputs ({missing}) are missing from input feed ({list(feed)})."
            )
        args = {arg.name: arg for arg in self.__inputs + self.__optional}
        if unknown := [name for name in given if name not in args]:
            raise errors.InvalidArgument.because(f"Invalid input name: {unknown[0]}")
        arrays = {name: _as_array(args[name], x, self.__dtypes[name]) for name, x in given.items()}
        shapes = {name: array.shape for name, array in arrays.items()}
        try:
            model = self.ulna_model
            try:
                model.outputs_for(shapes)
            except InputError:
                # A default is overridden.
                model = self.__at_shapes(tuple(sorted(shapes.items())))
            return model.run(arrays)
        except InputError as error:
            raise errors.InvalidArgument.because(error) from None
        except (ModelError, UnsupportedError) as error:
            raise errors.Fail.because(error) from None

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        arrays = InferenceSession.run(self, output_names, input_dict_ort_values, run_options)
        return list(map(OrtValue, arrays))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        def work() -> None:
            try:
                results = InferenceSession.run(self, output_names, input_feed, run_options)
            except UlnaError as error:
                callback([], user_data, str(error))
            else:
                callback(results, user_data, "")

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        bound = iobinding.outputs
        results = InferenceSession.run(self, list(bound), iobinding.inputs, run_options)
        for position, (name, target) in enumerate(bound.items()):
            if target is not None:
                expected, got = (f"{x.dtype}{list(x.shape)}" for x in (results[position], target))
                if got != expected:
                    raise errors.UsageError(f"the output {name!r} is {expected}, not {got}")
                target[...] = results[position]
                results[position] = target
        iobinding.results = results

    def get_inputs(self) -> list[NodeArg]:
        return list(self.__inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self.__outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self.__optional)

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(self.ulna_model.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: dict(self.__provider)}

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        self.__load(providers, provider_options)

    def end_profiling(self) -> str:
        return ""

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    enable_fallback = disable_fallback


def _load(
    source: str | bytes | os.PathLike[str],
    options: Mapping[str, Any],
    shapes: Sequence[tuple[str, tuple[int, ...]]] = (),
) -> Model:
    if not isinstance(source, bytes) and not Path(source).exists():
        raise errors.NoSuchFile.because(f"Load model from {source} failed: File doesn't exist")
    try:
        model = load(source, input_shapes=dict(shapes), **options)
    except UnsupportedError as error:
        raise errors.NotImplemented.because(error) from None
    except InputError as error:
        raise errors.InvalidArgument.because(error) from None
    except ModelError as error:
        kind = errors.InvalidGraph if _parses(source) else errors.InvalidProtobuf
        raise kind.because(error) from None
    if model.metadata.get("format") != "onnx":
        raise errors.InvalidProtobuf.because("the file is a model, but not in ONNX's format")
    return model


def _content(source: str | bytes | os.PathLike[str]) -> bytes:
    return source if isinstance(source, bytes) else Path(source).read_bytes()


def _parses(source: str | bytes | os.PathLike[str]) -> bool:
    from ulna.formats.onnx.messages import ModelProto

    try:
        return ModelProto.parse(_content(source)).graph is not None
    except ModelError:
        return False


def _as_array(arg: NodeArg, value: Any, dtype: DType) -> Array:
    """A list is converted to the input's type, even at a loss. Nothing else is."""
    try:
        array = np.asarray(value, dtype if isinstance(value, list) else None)
    except (ValueError, TypeError, OverflowError) as error:
        raise errors.UsageError(f"Could not create a tensor for {arg.name!r}: {error}") from None
    if array.dtype.name != dtype.name:
        raise errors.InvalidArgument.because(
            f"Unexpected input data type. Actual: ({type_name(array.dtype)}) , "
            f"expected: ({arg.type}) for input: {arg.name}"
        )
    if not arg.allows(array.shape):
        problem = "Got invalid dimensions" if array.ndim == len(arg.shape) else "Invalid rank"
        raise errors.InvalidArgument.because(
            f"{problem} for input: {arg.name} Got: {list(array.shape)} Expected: {arg.shape}"
        )
    return array
