"""How ONNX Runtime describes a model, its inputs and its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ulna.formats.onnx.naming import element_name, member_name, packed_names
from ulna.ir.types import DType
from ulna.runtime.signature import TensorInfo


def type_name(dtype: DType) -> str:
    return f"tensor({element_name(dtype.name)})"


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. In `shape`, a dynamic size is its name in the file, or else None."""

    name: str
    type: str
    _shape: Sequence[int | str | None]

    @property
    def shape(self) -> list[int | str | None]:
        return list(self._shape)

    @property
    def is_optional(self) -> bool:
        return self.type.startswith("optional(")

    @property
    def is_sequence(self) -> bool:
        return "seq(" in self.type

    def allows(self, shape: Sequence[int]) -> bool:
        """ONNX Runtime does not tell a scalar from an undeclared shape, and checks neither."""
        pairs = zip(self._shape, shape, strict=False)
        fits = all(size == given for size, given in pairs if isinstance(size, int))
        return fits and len(self._shape) in (0, len(shape))

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


def node_args(
    types: Mapping[str, str | None],
    tensors: Sequence[TensorInfo],
    metadata: Mapping[str, Any],
    fixed: Mapping[str, int],
) -> list[NodeArg]:
    """The file's inputs or outputs, from their declared `types` and the model's `tensors`.

    `fixed` has the sizes that the session's options give to named axes.
    """
    infos, args = {info.name: info for info in tensors}, []
    for name, type in types.items():
        if name in infos:
            is_map = name in metadata["map_keys"]
            shape = () if is_map else _shape_of(infos[name], metadata, fixed)
            if is_map and not type:
                key = "string" if isinstance(metadata["map_keys"][name][0], str) else "int64"
                type = f"seq(map({key},tensor(float)))"
            elif name in metadata["string_tensors"]:
                type = type or "tensor(string)"
            args.append(NodeArg(name, type or type_name(infos[name].dtype), shape))
        elif part := infos.get(member_name(name, 0)) or infos.get(packed_names(name)[0]):
            declared = metadata["declared_shapes"].get(name) or ()
            args.append(NodeArg(name, type or f"seq({type_name(part.dtype)})", declared))
        # Any other name is an initializer's.
    return args


def _shape_of(
    info: TensorInfo, metadata: Mapping[str, Any], fixed: Mapping[str, int]
) -> list[int | str | None]:
    """The sizes that Ulna has inferred, and the file's names for the dynamic ones."""
    if info.name in metadata["unranked_inputs"]:
        return []
    declared = metadata["declared_shapes"]
    names = {size for shape in declared.values() for size in shape or ()}
    stated = declared.get(info.name)
    if stated is None or len(stated) != len(info.shape):
        stated = [size if size in names else None for size in info.shape]
    return [
        size if isinstance(size, int) else fixed.get(name, name)
        for size, name in zip(info.shape, stated, strict=True)
    ]


class ModelMetadata:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.producer_name: str = metadata["producer"]
        self.graph_name: str = metadata["graph_name"]
        self.graph_description: str = metadata["graph_description"]
        self.domain: str = metadata["domain"]
        self.description: str = metadata["description"]
        self.version: int = metadata["version"]
        self.custom_metadata_map: dict[str, str] = dict(metadata["custom"])
