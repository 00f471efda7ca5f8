"""FlatBuffers tables, declared in Python, read with bounds checks, and written.

    class Tensor(Table):
        name = Text()
        shape = Numbers("i")
        type = Choice("b", "FLOAT32 INT8")

    data = encode(Tensor(name="x", shape=[1, 3]), b"DEMO")
    decode(Tensor, data).shape

Fields get their vtable slots in the order of declaration. Number types are format characters of
`struct`. A field is decoded when it is first read, and a `Vector` is a view of the file. An offset
that points outside the file raises `ModelError`.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar, overload

import numpy as np

from ulna.errors import ModelError
from ulna.flatbuffers.builder import Builder, Item
from ulna.ir.types import Array
from ulna.limits import DESCRIPTION_BYTES

T = TypeVar("T")
TableT = TypeVar("TableT", bound="Table")
FieldT = TypeVar("FieldT", bound="Field[Any]")

_OFFSET, _SIGNED_OFFSET, _SHORT = struct.Struct("<I"), struct.Struct("<i"), struct.Struct("<H")
_NUMBER_BYTES, _TABLE_BYTES = 40, 300
_MAX_SLOTS = 128


def damaged(why: str) -> ModelError:
    return ModelError(f"the file is damaged or cut short: {why}")


def span(data: bytes, start: int, size: int) -> int:
    """Check that the file has `size` bytes at `start`, and return `start`."""
    if start < 0 or start + size > len(data):
        raise damaged(f"it has {len(data)} bytes, but refers to {size} at offset {start}")
    return start


def _number(layout: struct.Struct, data: bytes, position: int) -> Any:
    return layout.unpack_from(data, span(data, position, layout.size))[0]


def _follow(data: bytes, position: int) -> int:
    return position + int(_number(_OFFSET, data, position))


def _vector(data: bytes, position: int, item_size: int) -> tuple[int, int]:
    """Where the vector that `position` points to starts, and its length."""
    head = _follow(data, position)
    count = _number(_OFFSET, data, head)
    return span(data, head + 4, count * item_size), count


def _decoded_vector(data: bytes, position: int, item_size: int, cost: int) -> tuple[int, int]:
    """As `_vector`, and charge `cost` bytes an item, for its Python objects, to the limit."""
    start, count = _vector(data, position, item_size)
    DESCRIPTION_BYTES.spend(count * cost, "the file's names and tables take")
    return start, count


class Table:
    """A table that is read from a file, or one made from keyword arguments for writing."""

    fields: ClassVar[dict[str, Field[Any]]] = {}
    slot_count: ClassVar[int] = 0
    _data = b""
    _position = 0
    _offsets: tuple[int, ...] = ()

    def __init_subclass__(cls) -> None:
        """A subclass's fields follow those that it inherits."""
        cls.fields, cls.slot_count = dict(cls.fields), cls.slot_count
        for name, field in vars(cls).items():
            if isinstance(field, Field):
                field.name, field.slot = name, cls.slot_count + field.slots - 1
                cls.fields[name] = field
                cls.slot_count += field.slots

    def __init__(self, **values: Any) -> None:
        if unknown := values.keys() - self.fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {sorted(unknown)}")
        vars(self).update(values)

    @classmethod
    def _at(cls, data: bytes, position: int) -> Self:
        vtable = position - _number(_SIGNED_OFFSET, data, position)
        count = max(_number(_SHORT, data, vtable) // 2 - 2, 0)
        if count > _MAX_SLOTS:
            raise damaged(f"a table has {count} fields")
        table = cls.__new__(cls)
        table._data, table._position = data, position
        table._offsets = struct.unpack_from(f"<{count}H", data, span(data, vtable + 4, 2 * count))
        return table

    def _locate(self, slot: int) -> int | None:
        offset = self._offsets[slot] if slot < len(self._offsets) else 0
        return self._position + offset if offset else None

    def has(self, name: str) -> bool:
        """Whether the file stores the field. An absent one reads as its default."""
        return self._locate(self.fields[name].slot) is not None

    def unread(self) -> list[str]:
        """The stored fields that no code has read and that differ from their defaults.

        Fields beyond those that the class declares are included, by slot number.
        """
        names = [
            name
            for name, field in self.fields.items()
            if name not in vars(self)
            and not field.is_ignored
            and self.has(name)
            and field.is_significant(getattr(self, name))
        ]
        later = range(self.slot_count, len(self._offsets))
        return names + [f"field {slot}" for slot in later if self._offsets[slot]]

    def _write(self, builder: Builder) -> int:
        given = vars(self)
        items: dict[int, Item] = {}
        for name, field in self.fields.items():
            if (value := given.get(name)) is not None:
                field.store(builder, items, value)
        return builder.table(items)


class Field(Generic[T]):
    """A field of a table."""

    name: str
    slot: int
    slots = 1
    default: Any = None
    is_ignored = False

    @overload
    def __get__(self, table: None, owner: type) -> Self: ...
    @overload
    def __get__(self, table: Table, owner: type) -> T: ...
    def __get__(self, table: Table | None, owner: type) -> Any:
        if table is None:
            return self
        position = table._locate(self.slot)
        value = self.default if position is None else self.load(table, position)
        vars(table)[self.name] = value
        return value

    def load(self, table: Table, position: int) -> T:
        raise NotImplementedError

    def is_significant(self, value: Any) -> bool:
        """Whether a stored `value` means anything other than the field's absence would."""
        return bool(value != self.default)

    def store(self, builder: Builder, items: dict[int, Item], value: Any) -> None:
        """Write any out-of-line data, and put the table's own entry for the slot in `items`."""
        raise NotImplementedError


class Unused(Field[None]):
    """Slots to skip: deprecated fields, or ones that do not affect what a model computes."""

    def __init__(self, slots: int = 1) -> None:
        self.slots = slots

    def load(self, table: Table, position: int) -> None:
        return None


def ignored(field: FieldT) -> FieldT:
    """Mark a field that writers fill in, but that a reader need not look at."""
    field.is_ignored = True
    return field


class _Scalar(Field[T]):
    def __init__(self, code: str, default: T) -> None:
        self.code, self.layout, self.default = code, struct.Struct(f"<{code}"), default

    def load(self, table: Table, position: int) -> Any:
        return _number(self.layout, table._data, position)

    def number(self, value: Any) -> Any:
        return value

    def store(self, builder: Builder, items: dict[int, Item], value: T) -> None:
        if value != self.default:
            items[self.slot] = self.layout.pack(self.number(value)), self.layout.size


class Int(_Scalar[int]):
    def __init__(self, code: str = "i", default: int = 0) -> None:
        super().__init__(code, default)


class Float(_Scalar[float]):
    def __init__(self, code: str = "f", default: float = 0.0) -> None:
        super().__init__(code, default)


class Bool(_Scalar[bool]):
    def __init__(self, default: bool = False) -> None:
        super().__init__("?", default)


class Choice(_Scalar[str]):
    """An enum, read as its name. `names`, a sequence or space-separated, are numbered from 0."""

    def __init__(self, code: str, names: str | Sequence[str], default: str | None = None) -> None:
        self.names = tuple(names.split() if isinstance(names, str) else names)
        super().__init__(code, default or self.names[0])

    def load(self, table: Table, position: int) -> str:
        number: int = super().load(table, position)
        if not 0 <= number < len(self.names):
            raise ModelError(f"{type(table).__name__}.{self.name} has the unknown value {number}")
        return self.names[number]

    def number(self, value: str) -> int:
        return self.names.index(value)


class Struct(Field["tuple[Any, ...] | None"]):
    """A struct of `count` numbers of one type, stored inline in the table."""

    def __init__(self, code: str, count: int) -> None:
        self.code, self.layout = code, struct.Struct(f"<{count}{code}")

    def load(self, table: Table, position: int) -> tuple[Any, ...]:
        return self.layout.unpack_from(table._data, span(table._data, position, self.layout.size))

    def store(self, builder: Builder, items: dict[int, Item], value: Sequence[Any]) -> None:
        items[self.slot] = self.layout.pack(*value), struct.calcsize(self.code)


def _text(data: bytes, position: int) -> str:
    start, size = _decoded_vector(data, position, 1, 1)
    return str(data[start : start + size], "utf-8", "replace")


class Text(Field[str]):
    default = ""

    def load(self, table: Table, position: int) -> str:
        return _text(table._data, position)

    def store(self, builder: Builder, items: dict[int, Item], value: str) -> None:
        items[self.slot] = builder.text(value)


class Vector(Field[Array]):
    """Numbers, as a read-only view of the file. It is written from an array or from bytes."""

    def __init__(self, code: str = "B", align: int = 4) -> None:
        self.dtype, self.align = np.dtype(f"<{code}"), align
        self.default = np.frombuffer(b"", self.dtype)

    def load(self, table: Table, position: int) -> Array:
        start, count = _vector(table._data, position, self.dtype.itemsize)
        return np.frombuffer(table._data, self.dtype, count, start)

    def is_significant(self, value: Array) -> bool:
        return value.size > 0

    def store(self, builder: Builder, items: dict[int, Item], value: Any) -> None:
        given = np.frombuffer(value, self.dtype) if isinstance(value, bytes) else value
        array = np.asarray(given, self.dtype).ravel()
        alignment = max(self.align, array.itemsize)
        items[self.slot] = builder.vector(array.view(np.uint8).data, array.size, alignment)


class Numbers(Field["tuple[Any, ...]"]):
    """A short vector, such as a shape, as a tuple of Python numbers."""

    default = ()

    def __init__(self, code: str = "i") -> None:
        self.code, self.size = code, struct.calcsize(f"<{code}")

    def load(self, table: Table, position: int) -> tuple[Any, ...]:
        start, count = _decoded_vector(table._data, position, self.size, _NUMBER_BYTES)
        return struct.unpack_from(f"<{count}{self.code}", table._data, start)

    def store(self, builder: Builder, items: dict[int, Item], value: Sequence[Any]) -> None:
        data = struct.pack(f"<{len(value)}{self.code}", *value)
        items[self.slot] = builder.vector(data, len(value), self.size)


def _elements(data: bytes, position: int) -> range:
    start, count = _decoded_vector(data, position, 4, _TABLE_BYTES)
    return range(start, start + 4 * count, 4)


class Texts(Field["tuple[str, ...]"]):
    default = ()

    def load(self, table: Table, position: int) -> tuple[str, ...]:
        return tuple(_text(table._data, place) for place in _elements(table._data, position))

    def store(self, builder: Builder, items: dict[int, Item], value: Sequence[str]) -> None:
        items[self.slot] = builder.references(list(map(builder.text, value)))


class Child(Field["TableT | None"]):
    """Another table, or None."""

    def __init__(self, kind: type[TableT]) -> None:
        self.kind = kind

    def load(self, table: Table, position: int) -> TableT:
        return self.kind._at(table._data, _follow(table._data, position))

    def store(self, builder: Builder, items: dict[int, Item], value: Table) -> None:
        items[self.slot] = value._write(builder)


class Children(Field["tuple[TableT, ...]"]):
    default = ()

    def __init__(self, kind: type[TableT]) -> None:
        self.kind = kind

    def load(self, table: Table, position: int) -> tuple[TableT, ...]:
        data = table._data
        return tuple(self.kind._at(data, _follow(data, at)) for at in _elements(data, position))

    def store(self, builder: Builder, items: dict[int, Item], value: Sequence[Table]) -> None:
        items[self.slot] = builder.references([child._write(builder) for child in value])


class Union(Field["Table | None"]):
    """A union of tables. `members` maps tags to classes, or lists the classes from tag 1 on.

    A member with an undeclared tag reads as a plain `Table`.
    """

    slots = 2

    def __init__(self, members: Mapping[int, type[Table]] | Sequence[type[Table]]) -> None:
        self.members = members if isinstance(members, Mapping) else dict(enumerate(members, 1))
        self._tags = {kind: tag for tag, kind in self.members.items()}

    def tag(self, table: Table) -> int:
        """The union's tag in a table from a file; 0 if the union is empty."""
        position = table._locate(self.slot - 1)
        return 0 if position is None else table._data[span(table._data, position, 1)]

    def load(self, table: Table, position: int) -> Table | None:
        if not (tag := self.tag(table)):
            return None
        return self.members.get(tag, Table)._at(table._data, _follow(table._data, position))

    def store(self, builder: Builder, items: dict[int, Item], value: Table) -> None:
        items[self.slot] = value._write(builder)
        items[self.slot - 1] = bytes([self._tags[type(value)]]), 1


def element(items: Sequence[T], index: int, what: str) -> T:
    """`items[index]`, with a `ModelError` if an index from a file is out of range."""
    if not 0 <= index < len(items):
        raise damaged(f"it refers to {what} {index}, and has {len(items)}")
    return items[index]


def has_identifier(data: bytes, identifier: bytes) -> bool:
    return data[4:8] == identifier


def decode(root: type[TableT], data: bytes) -> TableT:
    return root._at(data, _follow(data, 0))


def encode(root: Table, identifier: bytes = b"") -> bytes:
    """The file for a table that was made from keyword arguments. None leaves a field out."""
    builder = Builder()
    return builder.finish(root._write(builder), identifier)
