"""A loaded network's profiler, and the helper that reads its report."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from ulna.tools.armnn.profile import Profile


class IProfiler:
    def __init__(self, enabled: bool = False) -> None:
        self.enabled, self.profile = enabled, Profile()

    def EnableProfiling(self, enableProfiling: bool) -> None:
        self.enabled = enableProfiling

    def IsProfilingEnabled(self) -> bool:
        return self.enabled

    def event_log(self) -> str:
        return self.profile.as_table()

    def as_json(self) -> str:
        return self.profile.as_json()


class ProfilerData(NamedTuple):
    inference_data: dict[str, Any]
    per_workload_execution_data: dict[str, dict[str, Any]]


def get_profiling_data(profiler: IProfiler) -> ProfilerData:
    """The times of each inference and each kernel, keyed by the JSON report's event names."""
    report = json.loads(profiler.as_json())["ArmNN"]
    events = report.get("inference_measurements_#1", {}).get("Execute_#2", {})
    kernels = (name for name in events if "_Execute_#" in name)
    workloads = {
        name: {"time_unit": "us", "execution_time": list(times), "backend": backend}
        for name, ((_, backend, _), times) in zip(
            kernels, profiler.profile.kernels.items(), strict=True
        )
    }
    return ProfilerData(
        {"time_unit": "us", "execution_time": list(profiler.profile.inferences)}, workloads
    )
