"""PyArmNN's layer descriptors, generated from the descriptor tables of the `.armnn` schema.

A table's field `stride_x` becomes the descriptor's member `m_StrideX`.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ulna.flatbuffers import Child, Choice, Field, Numbers, Table
from ulna.formats.armnn import descriptors as tables
from ulna.formats.armnn import schema
from ulna.pyarmnn.enums import ENUMS
from ulna.pyarmnn.errors import ArmNNError
from ulna.pyarmnn.tensors import TensorShape


class PermutationVector(tuple[int, ...]):
    def GetSize(self) -> int:
        return len(self)

    def IsInverse(self, other: Sequence[int]) -> bool:
        return len(self) == len(other) and all(other[to] == n for n, to in enumerate(self))


def _member_name(field: str) -> str:
    return "m_vAxis" if field == "v_axis" else f"m_{field.title().replace('_', '')}"


def _enum_members(field: Choice) -> tuple[str, ...]:
    """The enum's members in PyArmNN's numbering, which differs from the file format's."""
    return next(names for names in ENUMS.values() if set(names) - {"-"} == set(field.names))


def _field_value(field: Field[Any], value: Any) -> Any:
    """Convert a descriptor member's value to what the table's `field` holds."""
    if isinstance(field, Choice):
        names = _enum_members(field)
        if value not in range(len(names)) or names[value] == "-":
            raise ArmNNError(f"{_member_name(field.name)} has the unknown value {value!r}")
        return names[value]
    if isinstance(field, Numbers):
        return np.array(list(value), np.int64).ravel()
    return value and value.as_table() if isinstance(field, Child) else value


class Descriptor:
    """The base of generated descriptors. Positional arguments set members in the table's order."""

    defaults: ClassVar[Mapping[str, Any]]

    def __init__(self, *values: Any) -> None:
        vars(self).update(copy.deepcopy(self.defaults))
        vars(self).update(zip(self.defaults, values, strict=False))

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.defaults:
            raise AttributeError(f"{type(self).__name__} has {list(self.defaults)}, not {name}")
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def as_table(self, table: type[Table]) -> Table:
        """Fill `table`. Other members are ignored: a descriptor may serve several layer types."""
        if absent := [name for name in table.fields if _member_name(name) not in self.defaults]:
            raise TypeError(f"{type(self).__name__} lacks {', '.join(map(_member_name, absent))}")
        return table(
            **{n: _field_value(f, getattr(self, _member_name(n))) for n, f in table.fields.items()}
        )


# PyArmNN's defaults, by member, where they differ from the schema's defaults.
_DEFAULTS: dict[str, Any] = {
    "m_BlockShape": [1, 1],
    "m_BlockSize": 1,
    "m_DataLayout": "NCHW",
    "m_PaddingMethod": "Exclude",
    "m_TargetShape": TensorShape(),
    "m_InputShape": TensorShape(),
    "m_DimMappings": PermutationVector(),
}
_UNIT_STRIDES = {"m_StrideX": 1, "m_StrideY": 1}
_NO_PADDING = [(0, 0), (0, 0)]
_LSTM = {"m_ActivationFunc": 1}
# Defaults that apply to one descriptor only. These also declare the members that the schema lacks
# because they repeat the output's TensorInfo, such as `m_OutputShape`.
_DEFAULTS_BY_LAYER: dict[str, dict[str, Any]] = {
    "ArgMinMax": {"m_Axis": -1, "m_Output_Type": ENUMS["DataType"].index("Signed32")},
    "BatchNormalization": {"m_Eps": 1e-4},
    "BatchToSpaceNd": {"m_Crops": _NO_PADDING},
    "Convolution2d": _UNIT_STRIDES,
    "Convolution3d": {**_UNIT_STRIDES, "m_StrideZ": 1, "m_DataLayout": "NDHWC"},
    "DepthToSpace": {"m_DataLayout": "NHWC"},
    "DepthwiseConvolution2d": _UNIT_STRIDES,
    "DetectionPostProcess": {"m_MaxClassesPerDetection": 1, "m_DetectionsPerClass": 1},
    "InstanceNormalization": {"m_Gamma": 1.0, "m_Eps": 1e-12},
    "Lstm": _LSTM,
    "Pooling3d": {"m_DataLayout": "NCDHW"},
    "Softmax": {"m_Beta": 1.0},
    "SpaceToBatchNd": {"m_PadList": _NO_PADDING},
    "SpaceToDepth": {"m_DataLayout": "NHWC"},
    "TransposeConvolution2d": {"m_OutputShapeEnabled": False, "m_OutputShape": []},
    "UnidirectionalSequenceLstm": _LSTM,
}


def _descriptor_class(
    name: str, table: type[Table], overrides: Mapping[str, Any]
) -> type[Descriptor]:
    defaults = {}
    for field in table.fields.values():
        member = _member_name(field.name)
        default = {**_DEFAULTS, **overrides}.get(
            member, [] if field.default == () else field.default
        )
        defaults[member] = (
            _enum_members(field).index(default) if isinstance(field, Choice) else default
        )
    if table is tables.ChannelShuffle:
        # PyArmNN's constructor takes the number of groups first, unlike the table.
        defaults = dict(reversed(defaults.items()))
    defaults |= {member: value for member, value in overrides.items() if member not in defaults}
    return type(name, (Descriptor,), {"defaults": defaults})


class ConcatDescriptor:
    def __init__(self, numViews: int = 0, numDimensions: int = 4) -> None:
        self._rank, self._axis = numDimensions, 1
        self._origins = [[0] * numDimensions for _ in range(numViews)]

    def GetNumViews(self) -> int:
        return len(self._origins)

    def GetNumDimensions(self) -> int:
        return self._rank

    def GetViewOrigin(self, idx: int) -> list[int]:
        return list(self._origins[idx])

    def SetViewOriginCoord(self, view: int, coord: int, value: int) -> None:
        self._set(self._origins, view, coord, value)

    def GetConcatAxis(self) -> int:
        return self._axis

    def SetConcatAxis(self, concatAxis: int) -> None:
        self._axis = concatAxis

    def _set(self, views: list[list[int]], view: int, axis: int, value: int) -> None:
        if view not in range(len(views)) or axis not in range(self._rank):
            raise ArmNNError(f"{len(views)} views of {self._rank} axes have no ({view}, {axis})")
        views[view][axis] = value

    def as_table(self, table: type[Table]) -> Table:
        return table(concat_axis=self._axis, view_origins=_coordinates(self._origins))


class SplitterDescriptor(ConcatDescriptor):
    def __init__(self, numViews: int = 0, numDimensions: int = 4) -> None:
        super().__init__(numViews, numDimensions)
        self._sizes = copy.deepcopy(self._origins)

    def GetViewSizes(self, idx: int) -> list[int]:
        return list(self._sizes[idx])

    def SetViewSize(self, view: int, coord: int, value: int) -> None:
        self._set(self._sizes, view, coord, value)

    def GetOrigins(self) -> ConcatDescriptor:
        return self

    def as_table(self, table: type[Table]) -> Table:
        return table(origins=super().as_table(tables.Origins), view_sizes=_coordinates(self._sizes))


def _coordinates(views: Iterable[Sequence[int]]) -> list[tables.Coordinates]:
    return [tables.Coordinates(data=tuple(view)) for view in views]


def CreateDescriptorForConcatenation(
    shapes: Sequence[TensorShape], concatenationDimension: int
) -> ConcatDescriptor:
    axis, descriptor = concatenationDimension, ConcatDescriptor(len(shapes), len(shapes[0]))
    descriptor.SetConcatAxis(axis)
    for view, start in enumerate(itertools.accumulate(shape[axis] for shape in shapes[:-1]), 1):
        descriptor.SetViewOriginCoord(view, axis, start)
    return descriptor


DESCRIPTORS: dict[str, type] = {
    f"{kind}Descriptor": _descriptor_class(
        f"{kind}Descriptor", table, _DEFAULTS_BY_LAYER.get(kind, {})
    )
    for kind in schema.KINDS
    if (table := schema.descriptor_of(kind)) not in (None, tables.Origins, tables.Views)
}
DESCRIPTORS["FakeQuantizationDescriptor"] = _descriptor_class(
    "FakeQuantizationDescriptor", Table, {"m_Min": -6.0, "m_Max": 6.0}
)
DESCRIPTORS |= {
    name: _descriptor_class(name, table, {})
    for name, table in (
        ("LstmInputParams", schema.LstmParameters),
        ("QuantizedLstmInputParams", schema.QuantizedLstmParameters),
    )
}
