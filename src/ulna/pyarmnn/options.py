"""Backend ids and the option classes. Options that Ulna lacks are stored but have no effect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ulna.tools.armnn.backends import supported_backends


class BackendId(str):
    def Get(self) -> str:
        return str(self)

    def IsCpuRef(self) -> bool:
        return self == "CpuRef"


class IDeviceSpec:
    def GetSupportedBackends(self) -> tuple[BackendId, ...]:
        return tuple(map(BackendId, supported_backends()))

    def __repr__(self) -> str:
        return f"IDeviceSpec {{ supportedBackends: [{', '.join(supported_backends())}]}}"


@dataclass
class BackendOption:
    name: str
    value: Any

    def GetName(self) -> str:
        return self.name

    def GetValue(self) -> Any:
        return self.value


class BackendOptions:
    def __init__(self, backend: str | BackendOptions) -> None:
        other = backend if isinstance(backend, BackendOptions) else None
        self._backend: BackendId = BackendId(backend) if other is None else other._backend
        self._options: list[BackendOption] = list(other or ())

    def AddOption(self, option: BackendOption) -> None:
        self._options.append(option)

    def GetBackendId(self) -> BackendId:
        return self._backend

    def GetOptionCount(self) -> int:
        return len(self._options)

    def GetOption(self, idx: int) -> BackendOption:
        return self._options[idx]

    __len__, __getitem__ = GetOptionCount, GetOption

    def __iter__(self) -> Iterator[BackendOption]:
        return iter(self._options)


@dataclass
class OptimizerOptions:
    m_ReduceFp32ToFp16: bool = False
    m_Debug: bool = False
    m_ReduceFp32ToBf16: bool = False
    m_shapeInferenceMethod: int = 0
    m_ImportEnabled: bool = False
    m_ModelOptions: Sequence[BackendOptions] = ()
    m_ExportEnabled: bool = False

    def load_options(self) -> dict[str, Any]:
        """The equivalent keyword arguments of `ulna.load`."""
        cpu = (
            o for group in self.m_ModelOptions if group.GetBackendId() == "CpuAcc" for o in group
        )
        threads = {option.name: option.value for option in cpu}.get("NumberOfThreads")
        narrow = "bfloat16" if self.m_ReduceFp32ToBf16 else None
        return {
            "threads": threads or None,
            "precision": "float16" if self.m_ReduceFp32ToFp16 else narrow,
        }


@dataclass
class ExternalProfilingOptions:
    m_EnableProfiling: bool = False
    m_OutgoingCaptureFile: str = ""
    m_IncomingCaptureFile: str = ""
    m_FileOnly: bool = False
    m_CapturePeriod: int = 10000


@dataclass
class CreationOptions:
    m_DynamicBackendsPath: str = ""
    m_EnableGpuProfiling: bool = False
    m_GpuAccTunedParameters: Any = None
    m_ProfilingOptions: ExternalProfilingOptions = field(default_factory=ExternalProfilingOptions)


@dataclass
class INetworkProperties:
    m_AsyncEnabled: bool = False
    m_InputSource: int = 0
    m_OutputSource: int = 0
    m_ProfilingEnabled: bool = False
    m_OutputNetworkDetailsMethod: int = 0
