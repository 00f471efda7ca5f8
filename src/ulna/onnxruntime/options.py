"""Options of sessions, runs and providers. Those that only tune ONNX Runtime have no effect."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

from ulna.ir.types import Array
from ulna.onnxruntime import errors
from ulna.onnxruntime.devices import OrtEpDevice
from ulna.onnxruntime.environment import CPU_PROVIDER
from ulna.onnxruntime.values import OrtValue

Providers: TypeAlias = "Sequence[str | tuple[str, Mapping[str, Any]]] | None"
ProviderOptions: TypeAlias = "Sequence[Mapping[str, Any]] | None"


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(eq=False)
class _Options:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise errors.UsageError(f"{type(self).__name__} has no configuration with key: {key}")
        return self._entries[key]


@dataclass(eq=False)
class RunOptions(_Options):
    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    add_run_config_entry = _Options._add_entry
    get_run_config_entry = _Options._get_entry


@dataclass(eq=False)
class SessionOptions(_Options):
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    # ONNX Runtime has no attributes for the rest, which the methods below record.
    free_dimensions: dict[str, int] = field(default_factory=dict)
    shared_initializers: dict[str, Array] = field(default_factory=dict)
    external_initializers: dict[str, Array] = field(default_factory=dict)
    external_files: dict[str, memoryview] = field(default_factory=dict)
    providers: list[tuple[str, Mapping[str, Any]]] = field(default_factory=list)

    add_session_config_entry = _Options._add_entry
    get_session_config_entry = _Options._get_entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.free_dimensions[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Has no effect: the axes stay dynamic, and Ulna specializes code to sizes that recur."""

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self.shared_initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        for name, value in zip(names, values, strict=True):
            self.external_initializers[name] = value.numpy()

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self.external_files[name] = memoryview(buffer).cast("B")[:length]

    def has_initializers(self) -> bool:
        return bool(self.shared_initializers or self.external_initializers or self.external_files)

    def add_provider(self, name: str, options: Mapping[str, Any]) -> None:
        self.providers.append((name, options))

    def add_provider_for_devices(
        self, devices: Sequence[OrtEpDevice], options: Mapping[str, Any]
    ) -> None:
        self.providers += [(device.ep_name, options) for device in devices]

    def has_providers(self) -> bool:
        return bool(self.providers)

    def set_provider_selection_policy(self, policy: int) -> None:
        """Has no effect: every policy selects the CPU."""

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise errors.NotImplemented.because("Ulna cannot run ONNX Runtime's custom operators")


def cpu_provider_options(providers: Providers, options: ProviderOptions) -> dict[str, str]:
    """The CPU provider's options. Any other provider is skipped with a warning."""
    providers = [providers] if isinstance(providers, str) else providers or ()
    if options and len(options) != len(providers):
        raise errors.UsageError("'providers' and 'provider_options' should be the same length")
    found: dict[str, str] = {}
    for position, provider in enumerate(providers):
        own = options[position] if options else {}
        name, given = (provider, own) if isinstance(provider, str) else provider
        if name == CPU_PROVIDER:
            found |= {str(key): str(value) for key, value in given.items()}
        else:
            absent = f"Specified provider {name!r} is not in available provider names."
            warnings.warn(f"{absent} Available providers: {CPU_PROVIDER!r}", stacklevel=4)
    return found


def load_options(session: SessionOptions, provider: Mapping[str, str]) -> dict[str, Any]:
    """The arguments for `ulna.load` that the session's and the provider's options imply."""
    return {
        "threads": session.intra_op_num_threads if session.intra_op_num_threads > 0 else None,
        "backends": provider.get("backends", "").replace(",", " ").split() or None,
        **{name: provider.get(name) for name in ("rounding", "precision", "isa")},
    }
