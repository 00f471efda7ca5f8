"""`InferenceSession`, which loads an ONNX model and runs it as ONNX Runtime's class does."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from ulna.api import load
from ulna.errors import InputError, ModelError, UlnaError, UnsupportedError
from ulna.ir.types import Array
from ulna.onnxruntime import errors
from ulna.onnxruntime.conversions import Converter
from ulna.onnxruntime.devices import CPU_MEMORY, OrtMemoryInfo
from ulna.onnxruntime.environment import CPU_PROVIDER, random_seed
from ulna.onnxruntime.metadata import ModelMetadata, NodeArg, node_args, type_name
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
from ulna.runtime.sources import FileSource, open_source

# How many variants of the model a session keeps. See `_load_variant`.
_KEPT_VARIANTS = 16
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_SAVED_FORMAT = "session.save_model_format"
_SAVED_DATA_NAME = "session.optimized_model_external_initializers_file_name"
_SAVED_DATA_THRESHOLD = "session.optimized_model_external_initializers_min_size_in_bytes"


class InferenceSession:
    """ONNX Runtime's session, on an `ulna.Model`, which is its attribute `ulna_model`.

    Libraries subclass it, so its private attributes have mangled names that cannot clash.
    """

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
        source = path_or_bytes
        self._model_path = None if isinstance(source, bytes) else os.fspath(source)
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = options = sess_options or SessionOptions()
        self.__source = _open(source, options._entries.get(_DATA_FOLDER))
        if options.has_initializers():
            from ulna.onnxruntime.model_files import with_initializers

            content = with_initializers(self.__source.content(), options)
            self.__source = self.__source.with_content(content)
        self.__load(providers or options.providers, provider_options)
        if options.enable_profiling:
            warnings.warn("no profile is written; use session.ulna_model.profile", stacklevel=2)
        if options.optimized_model_filepath:
            _save(self.__source, Path(options.optimized_model_filepath), options._entries)

    def __load(self, providers: Providers, provider_options: ProviderOptions) -> None:
        self.__provider = cpu_provider_options(providers, provider_options)
        # Libraries read these two private attributes of ONNX Runtime's session.
        self._providers = [CPU_PROVIDER]
        self._provider_options = {CPU_PROVIDER: dict(self.__provider)}
        options = load_options(self._sess_options, self.__provider)
        self.ulna_model = model = _seeded(_load(self.__source, options))
        self.__run = model.run
        self.__variant = lru_cache(_KEPT_VARIANTS)(partial(_load_variant, self.__source, options))
        self.__converter = Converter(model)
        metadata, fixed = model.metadata, self._sess_options.free_dimensions
        self.__inputs = node_args(metadata["input_types"], model.inputs, metadata, fixed)
        self.__outputs = node_args(metadata["output_types"], model.outputs, metadata, fixed)
        self.__optional = [
            NodeArg(name, type_name(dtype), metadata["declared_shapes"][name] or ())
            for name, dtype in metadata["optional_inputs"].items()
        ]
        self.__scalars = {
            name for name, shape in metadata["declared_shapes"].items() if shape == []
        }

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        if run_options is not None and run_options.terminate:
            raise errors.Fail.because("Exiting due to terminate flag being set to true.")
        converter = self.__converter
        unseen: dict[str, int] = {}
        try:
            outputs = self.__run(input_feed) if converter.has_plain_inputs else None
        except UlnaError:
            outputs = None
        if outputs is None:
            outputs = self.__run_converted(input_feed, unseen)
        elif converter.has_plain_outputs:
            try:
                return [outputs[n] for n in output_names] if output_names else [*outputs.values()]
            except KeyError:
                pass  # The name is reported below.
        declared = self.ulna_model.metadata["output_types"]
        if unknown := [name for name in output_names or () if name not in declared]:
            raise errors.InvalidArgument.because(f"Invalid output name:{unknown[0]}")
        return [converter.output(name, outputs, unseen) for name in output_names or declared]

    def __run_converted(self, feed: Mapping[str, Any], unseen: dict[str, int]) -> dict[str, Array]:
        """The slow path: convert what `Model.run` does not take, or raise ONNX Runtime's error."""
        given = {name: value for name, value in feed.items() if value is not None}
        absent = [arg for arg in self.__inputs if arg.name not in given]
        if missing := [arg.name for arg in absent if not arg.is_optional]:
            raise errors.UsageError(
                f"Required inputs ({missing}) are missing from input feed ({list(feed)})."
            )
        args = {arg.name: arg for arg in self.__inputs + self.__optional}
        if unknown := [name for name in given if name not in args]:
            raise errors.InvalidArgument.because(f"Invalid input name: {unknown[0]}")
        # The packed form of a sequence can say that it is absent. A tensor cannot.
        given |= {arg.name: None for arg in absent if arg.is_sequence}
        omitted = tuple(arg.name for arg in absent if not arg.is_sequence)
        arrays: dict[str, Array] = {}
        for name, value in given.items():
            arrays |= self.__converter.tensors_for(args[name], value, unseen)
        try:
            return self.__model_for(arrays, omitted).run(arrays)
        except InputError as error:
            raise errors.InvalidArgument.because(error) from None
        except (ModelError, UnsupportedError) as error:
            raise errors.Fail.because(error) from None

    def __model_for(self, arrays: Mapping[str, Array], omitted: tuple[str, ...]) -> Model:
        """The model, or a variant if initializers are overridden or scalars are given with axes."""
        overridable = self.ulna_model.metadata["optional_inputs"]
        shapes = sorted(
            (name, array.shape)
            for name, array in arrays.items()
            if name in overridable or (array.ndim and name in self.__scalars)
        )
        return self.__variant(tuple(shapes), omitted) if shapes or omitted else self.ulna_model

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
        callback: Callable[[list[Any], Any, str], object],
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
        results = self.__run_into(bound, iobinding.inputs, run_options)
        if results is None:
            results = InferenceSession.run(self, list(bound), iobinding.inputs, run_options)
        for position, (name, target) in enumerate(bound.items()):
            if target is not None and target is not results[position]:
                expected, got = (f"{x.dtype}{list(x.shape)}" for x in (results[position], target))
                if got != expected:
                    raise errors.UsageError(f"the output {name!r} is {expected}, not {got}")
                target[...] = results[position]
                results[position] = target
        iobinding.results = results

    def __run_into(
        self,
        bound: Mapping[str, Array | None],
        feed: Mapping[str, Any],
        run_options: RunOptions | None,
    ) -> list[Any] | None:
        """Run straight into the bound buffers, which updates a shared KV cache in place.

        None means that the run needs conversions, or has an error for `run` to report.
        """
        converter = self.__converter
        is_plain = bound and converter.has_plain_inputs and converter.has_plain_outputs
        if not is_plain or (run_options is not None and run_options.terminate):
            return None
        try:
            outputs = self.__run(feed, out=bound)
        except UlnaError:
            return None
        return [outputs[name] for name in bound]

    def get_inputs(self) -> list[NodeArg]:
        return list(self.__inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self.__outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self.__optional)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [CPU_MEMORY] * len(self.__inputs)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [CPU_MEMORY] * len(self.__outputs)

    create_ortvalue_from_shape_and_type = staticmethod(OrtValue.ortvalue_from_shape_and_type)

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

    def get_profiling_start_time_ns(self) -> int:
        """0, as in ONNX Runtime when it is not profiling."""
        return 0

    def disable_fallback(self) -> None:
        """Does nothing: the CPU provider is the only one, so a session never falls back."""

    enable_fallback = disable_fallback


def _open(location: str | bytes | os.PathLike[str], data_folder: str | None) -> FileSource:
    """The model's source, which variants are loaded from even if the file changes or goes."""
    if not isinstance(location, bytes) and not Path(location).exists():
        raise errors.NoSuchFile.because(f"Load model from {location} failed: File doesn't exist")
    try:
        source = open_source(location)
    except InputError as error:
        raise errors.InvalidArgument.because(error) from None
    if not data_folder:
        return source
    # External data is found beside a source's path, and no file need exist at that path.
    return FileSource.of_bytes(source.content(), Path(data_folder, "model in memory").absolute())


def _load(source: FileSource, options: Mapping[str, Any]) -> Model:
    try:
        model = load(source, **options)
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


def _load_variant(
    source: FileSource,
    options: Mapping[str, Any],
    shapes: Sequence[tuple[str, tuple[int, ...]]],
    omitted: Sequence[str],
) -> Model:
    """The model with inputs of these `shapes`, and without the optional inputs `omitted`."""
    if omitted:
        from ulna.onnxruntime.model_files import without_inputs

        source = source.with_content(without_inputs(source.content(), omitted))
    try:
        return _seeded(load(source, input_shapes=dict(shapes), **options))
    except ModelError as error:
        # The model itself has loaded, so the feed is at fault.
        raise errors.InvalidArgument.because(error) from None


def _seeded(model: Model) -> Model:
    """Start the model's random generator, if it has one, from the seed given to `set_seed`."""
    if (seed := random_seed()) is not None and "random" in model.state:
        from ulna.ops.random import seeded

        model.set_state({"random": seeded(seed)})
    return model


def _save(source: FileSource, target: Path, entries: Mapping[str, str]) -> None:
    """Write `optimized_model_filepath`. It gets the model unoptimized: compiled code is cached."""
    from ulna.onnxruntime.model_files import save_copy

    implied = "ORT" if target.suffix.lower() == ".ort" else "ONNX"
    if (entries.get(_SAVED_FORMAT) or implied) == "ORT":
        raise errors.NotImplemented.because("Ulna cannot save a model in the ORT format")
    smallest = int(entries.get(_SAVED_DATA_THRESHOLD, 1024))
    save_copy(source.content(), source.path, target, entries.get(_SAVED_DATA_NAME), smallest)


def _parses(source: FileSource) -> bool:
    from ulna.formats.onnx.messages import ModelProto

    try:
        return ModelProto.parse(source.content()).graph is not None
    except ModelError:
        return False
