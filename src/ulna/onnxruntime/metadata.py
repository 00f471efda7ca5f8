"""How ONNX Runtime describes a model, its inputs and its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ulna.ir.types import DType
from ulna.runtime.signature import TensorInfo

_SPELLINGS = {"float32": "float", "float64": "double"}


def type_name(dtype: DType) -> str:
    return f"tensor({_SPELLINGS.get(dtype.name, dtype.name.replace('_', ''))})"


@dataclass(frozen=True)
class NodeArg:
    """A dynamic size is its name in the file, or None if it has none."""

    name: str
    type: str
    _shape: Sequence[int | str | None]
    takes_any_rank: bool = False

    @property
    def shape(self) -> list[int | str | None]:
        return list(self._shape)

    @staticmethod
    def of(info: TensorInfo, metadata: Mapping[str, Any], fixed: Mapping[str, int]) -> NodeArg:
        """What the file declares, and what Ulna has worked out beyond that."""
        if info.name in metadata["unranked_inputs"]:
            return NodeArg(info.name, type_name(info.dtype), (), takes_any_rank=True)
        declared = metadata["declared_shapes"]
        names = {size for shape in declared.values() for size in shape or ()}
        stated = declared.get(info.name)
        if stated is None or len(stated) != len(info.shape):
            stated = [size if size in names else None for size in info.shape]
        shape = [
            size if isinstance(size, int) else fixed.get(name, name)
            for size, name in zip(info.shape, stated, strict=True)
        ]
        return NodeArg(info.name, type_name(info.dtype), shape)

    def allows(self, shape: Sequence[int]) -> bool:
        pairs = zip(self._shape, shape, strict=False)
        fits = all(size == given for size, given in pairs if isinstance(size, int))
        return fits and (self.takes_any_rank or len(shape) == len(self._shape))

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class ModelMetadata:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.producer_name: str = metadata["producer"]
        self.graph_name: str = metadata["graph_name"]
        self.graph_description: str = metadata["graph_description"]
        self.domain: str = metadata["domain"]
        self.description: str = metadata["description"]
        self.version: int = metadata["version"]
        self.custom_metadata_map: dict[str, str] = dict(metadata["custom"])
