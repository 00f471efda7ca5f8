"""A model over many machines, with Ray Data (the extra `ray`).

dataset.map_batches(Predictor, fn_constructor_args=["model.onnx"], compute=ActorPoolStrategy())
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ulna.api import load
from ulna.errors import InputError
from ulna.ir.types import Array
from ulna.runtime.signature import TensorInfo
from ulna.runtime.sources import Location


class Predictor:
    """Ray makes one in each worker, so the model is compiled once there, for that CPU.

    `model` is bytes, or a path that the workers can read. `inputs` names the columns that feed
    the model's inputs, if their names differ. The outputs are added to the columns in `keep`,
    which by default are all the others. `options` are those of `ulna.load`.
    """

    def __init__(
        self,
        model: Location,
        inputs: Sequence[str] | None = None,
        keep: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        self.model = load(model, **{"threads": _assigned_cores(), **options})
        self._infos, self._keep = self.model.inputs, keep
        self._columns = list(inputs or (info.name for info in self._infos))
        if len(self._columns) != len(self._infos):
            names = [info.name for info in self._infos]
            raise InputError(f"inputs: expected a column for each of {names}, but got {inputs}")
        self._has_state = bool(self.model.state)

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        others = [name for name in batch if name not in self._columns]
        keep = others if self._keep is None else self._keep
        if absent := [name for name in (*self._columns, *keep) if name not in batch]:
            raise InputError(f"expected the columns {absent} among {list(batch)}")
        if clashing := [info.name for info in self.model.outputs if info.name in keep]:
            raise InputError(f"the outputs {clashing} would replace columns; choose with `keep`")
        columns = [batch[name] for name in self._columns]
        outputs = self.model.run(*columns) if self._takes_whole(columns) else self._by_row(columns)
        return {**{name: batch[name] for name in keep}, **outputs}

    def _takes_whole(self, columns: Sequence[Array]) -> bool:
        """Whether the first axis of every input and output is one dynamic batch."""
        firsts = {info.shape[:1] for info in (*self._infos, *self.model.outputs)}
        is_batched = [list(map(type, first)) for first in firsts] == [[str]]
        pairs = zip(columns, self._infos, strict=True)
        is_regular = all(x.dtype != object and x.ndim == len(info.shape) for x, info in pairs)
        return is_batched and is_regular and not self._has_state

    def _by_row(self, columns: Sequence[Array]) -> dict[str, Array]:
        """Rows come to a worker in no set order, so none inherits another's state."""
        results: dict[str, list[Array]] = {info.name: [] for info in self.model.outputs}
        for row in zip(*columns, strict=True):
            arrays = list(map(_with_batch, row, self._infos))
            batched = any(x.ndim != np.ndim(given) for x, given in zip(arrays, row, strict=True))
            if self._has_state:
                self.model.reset()
            for name, array in self.model.run(*arrays).items():
                results[name].append(array[0] if batched and array.shape[:1] == (1,) else array)
        return {name: _column(rows) for name, rows in results.items()}


def _with_batch(row: Array, info: TensorInfo) -> Array:
    return np.expand_dims(row, 0) if np.ndim(row) < len(info.shape) else np.asarray(row)


def _column(rows: Sequence[Array]) -> Array:
    if len({row.shape for row in rows}) == 1:
        return np.stack(rows)
    return np.fromiter(rows, object, len(rows))


def _assigned_cores() -> int | None:
    """Workers share a machine, so each keeps to the cores that Ray gave it."""
    ray = sys.modules.get("ray")
    context = ray.get_runtime_context() if ray and ray.is_initialized() else None
    if context is None or context.get_task_id() is None:
        return None
    return max(1, int(context.get_assigned_resources().get("CPU", 1)))
