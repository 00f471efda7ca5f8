"""Tensors in a backend's own memory, and how one gets from one backend to another."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ulna.errors import InputError
from ulna.ir.types import Array, DType
from ulna.memory.external import is_plain, map_memory


class MemorySource(enum.Flag):
    """What can be imported or exported: `MALLOC` is an array, `DMA_BUF` a file descriptor."""

    NONE = 0
    MALLOC = enum.auto()
    DMA_BUF = enum.auto()


class TensorHandle(ABC):
    """`tensor` is what the backend's workloads are given: an array, or a device's buffer."""

    def __init__(self, tensor: Any, shape: tuple[int, ...], dtype: DType) -> None:
        self.tensor, self.shape, self.dtype = tensor, shape, dtype

    @abstractmethod
    def map(self, write: bool = False) -> Array:
        """Map the elements into host memory until `unmap`. With `write`, all must be replaced."""

    def unmap(self) -> None:  # noqa: B027
        """End the mapping, and pass on what was written."""

    @contextmanager
    def mapped(self, write: bool = False) -> Iterator[Array]:
        array = self.map(write)
        try:
            yield array
        finally:
            self.unmap()

    def export(self, source: MemorySource) -> Any:
        """The same memory, as one of the factory's `exports`."""
        raise NotImplementedError

    def sub_tensor(self, origin: Sequence[int], shape: Sequence[int]) -> TensorHandle | None:
        """A part of this tensor that shares its memory, or None if the layout forbids it."""
        return None


class TensorHandleFactory(ABC):
    """One kind of memory. Factories with the same `name` can use each other's handles."""

    name: ClassVar[str]
    imports: ClassVar[MemorySource] = MemorySource.NONE
    exports: ClassVar[MemorySource] = MemorySource.NONE

    @abstractmethod
    def create(self, shape: tuple[int, ...], dtype: DType) -> TensorHandle:
        """A new tensor. Its memory is freed with the handle."""

    def import_memory(
        self, memory: Any, source: MemorySource, shape: tuple[int, ...], dtype: DType
    ) -> TensorHandle | None:
        """A handle on `memory`, which is one of `imports`; or None to have it copied."""
        return None


class HostHandle(TensorHandle):
    def __init__(self, array: Array) -> None:
        super().__init__(array, array.shape, array.dtype)

    def map(self, write: bool = False) -> Array:
        array: Array = self.tensor
        return array

    def export(self, source: MemorySource) -> Array:
        return self.map()

    def sub_tensor(self, origin: Sequence[int], shape: Sequence[int]) -> TensorHandle | None:
        spans = [slice(start, start + size) for start, size in zip(origin, shape, strict=True)]
        box: Array = self.tensor[*spans, ...]
        if box.shape != tuple(shape) or min(origin, default=0) < 0:
            raise InputError(f"{list(shape)} at {list(origin)} is not inside {list(self.shape)}")
        return HostHandle(box) if is_plain(box) else None


class HostFactory(TensorHandleFactory):
    """NumPy arrays: the caller's memory, and that of backends with no factory of their own."""

    name = "host"
    imports = MemorySource.MALLOC | MemorySource.DMA_BUF
    exports = MemorySource.MALLOC

    def create(self, shape: tuple[int, ...], dtype: DType) -> TensorHandle:
        return HostHandle(np.empty(shape, dtype))

    def import_memory(
        self, memory: Any, source: MemorySource, shape: tuple[int, ...], dtype: DType
    ) -> TensorHandle | None:
        array = memory if source is MemorySource.MALLOC else map_memory(memory, shape, dtype)
        return HostHandle(array) if is_plain(array) else None


HOST = HostFactory()


class EdgeStrategy(enum.StrEnum):
    DIRECT = "direct"
    IMPORT = "import"
    COPY = "copy"


class Edge(NamedTuple):
    """How a tensor gets from the memory of one backend, or of the "caller", to another's."""

    tensor: str
    producer: str
    consumer: str
    strategy: EdgeStrategy


class FactoryRegistry:
    """The factory of each backend, and the strategy for an edge between any two."""

    CALLER = "caller"

    def __init__(self) -> None:
        self._factories: dict[str, TensorHandleFactory] = {self.CALLER: HOST}

    def register(self, backend: str, factory: TensorHandleFactory) -> None:
        self._factories[backend] = factory

    def __getitem__(self, backend: str) -> TensorHandleFactory:
        return self._factories[backend]

    def strategy(self, owner: str, user: str) -> EdgeStrategy:
        """How backend `user` accesses a tensor in the memory of backend `owner`."""
        if self[owner].name == self[user].name:
            return EdgeStrategy.DIRECT
        shared = self[owner].exports & self[user].imports
        return EdgeStrategy.IMPORT if shared else EdgeStrategy.COPY

    def share(self, handle: TensorHandle, owner: str, user: str) -> TensorHandle | None:
        """A handle of `user`'s on the same memory, or None if the tensor must be copied."""
        if self.strategy(owner, user) is EdgeStrategy.DIRECT:
            return handle
        for source in self[owner].exports & self[user].imports:
            memory = handle.export(source)
            if imported := self[user].import_memory(memory, source, handle.shape, handle.dtype):
                return imported
        return None


def copy(source: TensorHandle, target: TensorHandle) -> None:
    with source.mapped() as elements, target.mapped(write=True) as room:
        room[...] = elements
