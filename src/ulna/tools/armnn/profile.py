"""Times of inferences and their kernels, in the formats of Arm NN's profiler."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ulna.tools.armnn.backends import armnn_name

if TYPE_CHECKING:
    from ulna.ir.types import Array
    from ulna.runtime.model import Model

    Run = Callable[..., dict[str, Array]]


class Profile:
    """Microseconds for each run, of the whole inference and of each kernel."""

    def __init__(self) -> None:
        self.inferences: list[float] = []
        self.kernels: dict[tuple[int, str, str], list[float]] = {}

    def timed(self, run: Run, model: Model, *inputs: Any) -> dict[str, Array]:
        """Time `run`. Kernels are timed in separate runs, which keep the model's state."""
        for position, kernel in enumerate(model.profile(*inputs, repeats=1)):
            key = position, armnn_name(kernel.backend), kernel.name
            self.kernels.setdefault(key, []).append(kernel.seconds * 1e6)
        start = time.perf_counter()
        outputs = run(*inputs)
        self.inferences.append((time.perf_counter() - start) * 1e6)
        return outputs

    def as_json(self) -> str:
        numbers = itertools.count(1)

        def event(name: str, times: list[float]) -> tuple[str, dict[str, Any]]:
            number = next(numbers)
            clock = {"type": "Measurement", "raw": [round(t, 6) for t in times], "unit": "us"}
            return f"{name}_#{number}", {"type": "Event", f"Wall clock time_#{number}": clock}

        name, inference = event("inference_measurements", self.inferences)
        key, execute = event("Execute", self.inferences)
        for (_, backend, kernel), times in self.kernels.items():
            execute.update([event(f"{backend}_{kernel}_Execute", times)])
        events = {name: {**inference, key: execute}} if self.inferences else {}
        return json.dumps({"ArmNN": events}, indent="\t")

    def as_table(self) -> str:
        rows = {"EnqueueWorkload": self.inferences} if self.inferences else {}
        rows |= {
            f"{n} {backend}_{name}": times for (n, backend, name), times in self.kernels.items()
        }
        lines = ["Event Stats - Name | Avg (ms) | Min (ms) | Max (ms) | Total (ms) | Count"]
        for name, times in rows.items():
            figures = sum(times) / len(times), min(times), max(times), sum(times)
            cells = "".join(f"{figure / 1000:12.6f}" for figure in figures)
            lines.append(f"{name:>50}{cells}{len(times):10}")
        return "\n".join(lines) + "\n"
