"""ONNX Runtime's descriptions of devices and allocators. The only device is the CPU."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from ulna.onnxruntime.environment import CPU_PROVIDER, get_version_string
from ulna.onnxruntime.errors import UsageError


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(enum.IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtHardwareDeviceType(enum.IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtExecutionProviderDevicePolicy(enum.IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise UsageError(f"expected the device 'cpu', but got {device_type!r}")


@dataclass(frozen=True)
class OrtDevice:
    _device_id: int = 0
    _vendor_id: int = 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        require_cpu(ort_device_name)
        return OrtDevice(device_id, max(vendor_id, 0))

    def device_id(self) -> int:
        return self._device_id

    def device_vendor_id(self) -> int:
        return self._vendor_id

    def device_type(self) -> int:
        return int(OrtHardwareDeviceType.CPU)

    def device_mem_type(self) -> int:
        return int(OrtDeviceMemoryType.DEFAULT)


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0


CPU_MEMORY = OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)


class OrtArenaCfg:
    """Settings of ONNX Runtime's arena. They have no effect: Ulna plans each model's memory."""

    def __init__(self, *settings: int | Mapping[str, int]) -> None:
        self.settings = settings


@dataclass(frozen=True)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType = OrtHardwareDeviceType.CPU
    vendor: str = ""
    vendor_id: int = 0
    device_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OrtEpDevice:
    """An execution provider, and the device that it runs on."""

    ep_name: str = CPU_PROVIDER
    ep_vendor: str = "Ulna"
    ep_metadata: dict[str, str] = field(default_factory=lambda: {"version": get_version_string()})
    ep_options: dict[str, str] = field(default_factory=dict)
    device: OrtHardwareDevice = field(default_factory=OrtHardwareDevice)


def get_ep_devices() -> list[OrtEpDevice]:
    return [OrtEpDevice()]
