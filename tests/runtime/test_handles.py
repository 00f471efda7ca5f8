import os
import weakref

import numpy as np
import pytest

import ulna
from tests.runtime.helpers import RESNET, backend_named, floats, graph_of, noise, only
from tests.support.resources import model_path
from ulna.backends.interface import Workload
from ulna.backends.reference import ReferenceBackend
from ulna.ir.types import FLOAT32
from ulna.memory.handles import (
    HOST,
    EdgeStrategy,
    FactoryRegistry,
    HostHandle,
    MemorySource,
    TensorHandle,
    TensorHandleFactory,
)
from ulna.ops.elementwise import Binary


class Buffer:
    """Stands for a device's memory: it is no array, and only `DeviceWorkload` looks inside."""

    def __init__(self, array, descriptor=None):
        self.array, self.descriptor = array, descriptor


class DeviceHandle(TensorHandle):
    def map(self, write=False):
        self.staged = np.empty(self.shape, self.dtype) if write else self.tensor.array.copy()
        self.writing = write
        return self.staged

    def unmap(self):
        if self.writing:
            self.tensor.array[...] = self.staged

    def export(self, source):
        return self.tensor.descriptor


class Discrete(TensorHandleFactory):
    name = "discrete"

    def create(self, shape, dtype):
        return DeviceHandle(Buffer(np.empty(shape, dtype)), shape, dtype)


class Unified(TensorHandleFactory):
    """It takes the host's memory, and gives its own as file descriptors."""

    name = "unified"
    imports, exports = MemorySource.MALLOC, MemorySource.DMA_BUF

    def create(self, shape, dtype):
        descriptor = os.memfd_create("tensor")
        os.ftruncate(descriptor, int(np.prod(shape)) * dtype.itemsize)
        buffer = Buffer(ulna.map_memory(descriptor, shape, dtype), descriptor)
        weakref.finalize(buffer, os.close, descriptor)
        return DeviceHandle(buffer, shape, dtype)

    def import_memory(self, memory, source, shape, dtype):
        return DeviceHandle(Buffer(memory), shape, dtype)


class Refusing(Unified):
    name = "refusing"

    def import_memory(self, memory, source, shape, dtype):
        return None


class DeviceWorkload(Workload):
    def __init__(self, inner):
        self.inner = inner

    def run(self, arguments, results, sizes):
        self.inner.run([x.array for x in arguments], [y.array for y in results], sizes)


def only_binary_sums(self, node):
    is_sum = node.op == Binary("add") and all(value.data is None for value in node.inputs)
    return None if is_sum else "it only adds"


def device(factory):
    return backend_named(
        factory.name,
        declines=only_binary_sums,
        handle_factory=lambda self: factory,
        compile=lambda self, graph: DeviceWorkload(ReferenceBackend(self.options).compile(graph)),
    )


@pytest.mark.parametrize(
    ("factory", "strategy", "copies"),
    [(Discrete(), "copy", 9), (Unified(), "import", 0), (Refusing(), "import", 6)],
)
def test_copies_are_counted_across_a_mixed_network(factory, strategy, copies):
    path = model_path(RESNET)
    plain, mixed = ulna.load(path), ulna.load(path, backends=[device(factory), "cpu"])
    crossing = [edge for edge in mixed.edges if factory.name in (edge.producer, edge.consumer)]
    assert {edge.strategy for edge in mixed.edges if edge not in crossing} == {"direct"}
    assert {edge.strategy for edge in crossing} == {strategy}
    # Three residual additions, each with two tensors in and one out.
    assert len(crossing) == 9
    for runs in (1, 2):
        inputs = noise(plain, runs)
        np.testing.assert_allclose(only(mixed.run(*inputs)), only(plain.run(*inputs)), atol=1e-5)
        assert mixed.copies == runs * copies
    assert plain.copies == 0


@pytest.mark.parametrize(("factory", "copies"), [(Discrete(), 3), (Unified(), 0)])
def test_the_callers_tensors_reach_a_device_and_come_back(factory, copies):
    graph = graph_of(lambda x: {"y": (y := x + x), "z": y * y + x + y}, x=(5,))
    model, x = ulna.compile(graph, backends=[device(factory), "reference"]), floats(5)
    np.testing.assert_allclose(list(model.run(x).values()), [2 * x, 4 * x * x + 3 * x], 1e-5)
    # x goes in once and y out once, though two workloads on the device read each; y * y goes in.
    assert model.copies == (copies and copies + 1)


def test_addresses_are_equal_after_an_import():
    registry = FactoryRegistry()
    for factory in (Unified(), Discrete(), HOST):
        registry.register(factory.name, factory)
    handle = HOST.create((4,), FLOAT32)
    assert registry.share(handle, "caller", "host") is handle
    assert registry.share(handle, "host", "unified").tensor.array is handle.tensor
    assert registry.share(handle, "host", "discrete") is None
    assert registry.strategy("unified", "discrete") is EdgeStrategy.COPY

    on_device = registry["unified"].create((4,), FLOAT32)
    with registry.share(on_device, "unified", "host").mapped(write=True) as array:
        array[:] = 7
    assert on_device.tensor.array.tolist() == [7] * 4


def test_a_sub_tensor_shares_its_parents_memory_where_the_layout_allows():
    parent = HostHandle(np.zeros((4, 3), np.float32))
    with parent.sub_tensor((1, 0), (2, 3)).mapped(write=True) as rows:
        rows[...] = 1
    assert parent.tensor.sum(1).tolist() == [0, 3, 3, 0]
    assert parent.sub_tensor((0, 1), (4, 2)) is None
    with pytest.raises(ulna.InputError, match="not inside"):
        parent.sub_tensor((3, 0), (2, 3))
