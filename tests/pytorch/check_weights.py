"""`torch.compile(backend="ulna")` notices every change to a weight that it has compiled in."""

import copy
import ctypes
import gc
import os
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from tests.pytorch.compiling import compiled, small
from tests.pytorch.settings import COMPILED, QUICK, inference  # noqa: F401
from ulna.pytorch import weights
from ulna.system import write_tracking

pytest_plugins = ["tests.pytorch.compiling"]


@pytest.fixture(autouse=True, params=["tracked", "untracked"])
def tracking(request, monkeypatch):
    """Whether the system tracks writes. If so, it does for the smallest weights too."""
    if request.param == "untracked":
        monkeypatch.setattr(write_tracking, "page_protection", lambda pid: None)
        return False
    if write_tracking.page_protection(os.getpid()) is None:
        pytest.skip("this system does not track writes")
    monkeypatch.setattr(write_tracking, "_LEAST_TRACKED_BYTES", 0)
    return True


@pytest.fixture
def bytes_read(monkeypatch):
    """Makes a call, and gives how many bytes of weights it has checksummed."""
    sizes, checksum = [], weights.checksum
    monkeypatch.setattr(weights, "checksum", lambda x: sizes.append(len(x)) or checksum(x))

    def measure(function, *inputs):
        sizes.clear()
        function(*inputs)
        return sum(sizes)

    return measure


def restride(weight):
    weight.data = weight.data.as_strided((16, 4), (1, 16) if weight.is_contiguous() else (4, 1))


def step(module, optimizer, **options):
    for weight in module.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer(module.parameters(), lr=0.1, **options).step()


def floats_at(tensor):
    """The memory as native code has it, with no reference to the tensor."""
    return (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())


CHANGES = {
    "load_state_dict": lambda module: module.load_state_dict(small().state_dict()),
    "assigned": lambda module: module.load_state_dict(small().state_dict(), assign=True),
    "in place": lambda module: module[0].weight.neg_(),
    "one element of data": lambda module: module[1].bias.data[2].add_(9),
    "new data": lambda module: setattr(module[0].weight, "data", torch.randn(16, 4)),
    "other strides": lambda module: restride(module[0].weight),
    "storage": lambda module: (
        module[0].weight.untyped_storage().copy_(torch.randn(64).untyped_storage())
    ),
    "out": lambda module: torch.randn(16, 4, out=module[0].weight.data),
    "vector": lambda module: nn.utils.vector_to_parameters(torch.randn(112), module.parameters()),
    "statistics": lambda module: copy.copy(module[1]).train()(torch.randn(5, 16)),
    "SGD": lambda module: step(module, torch.optim.SGD),
    "foreach Adam": lambda module: step(module, torch.optim.Adam, foreach=True),
    "fused SGD": lambda module: step(module, torch.optim.SGD, fused=True),
    "fused AdamW": lambda module: step(module, torch.optim.AdamW, fused=True),
    "new pointer": lambda module: floats_at(module[1].bias).__setitem__(0, module[1].bias[0] + 9),
    "through numpy": lambda module: np.add.at(module[1].bias.detach().numpy(), 1, 9),
    "buffer": lambda module: module[1].running_mean.sub_(3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_noticed(change, models):
    module, x = small(), torch.randn(3, 4)
    fast = compiled(module)
    before = fast(x)
    assert_close(fast(x), module(x))
    assert len(models) == 1
    for _ in range(2):
        CHANGES[change](module)
        assert_close(fast(x), module(x))
        assert not torch.equal(module(x), before)
        before = module(x)


def test_a_change_is_noticed_by_each_graph_that_reads_the_weight():
    module = small()
    fast = compiled(module, dynamic=False)
    for _ in range(2):
        for x in (torch.randn(3, 4), torch.randn(5, 4)):
            assert_close(fast(x), module(x))
        module[0].bias.data += 1


def test_weights_made_in_inference_mode_or_in_an_arrays_memory_are_watched():
    with torch.inference_mode():
        module, x, array = nn.Linear(4, 4), torch.randn(3, 4), np.ones(4, np.float32)
        module.bias = nn.Parameter(torch.from_numpy(array))
        fast = compiled(module)
        for change in (lambda: None, module.weight.neg_, lambda: array.put(2, 7)):
            change()
            assert_close(fast(x), module(x))


def large():
    return nn.Linear(600, 600, bias=False)


@pytest.mark.parametrize("position", [0, 7, 1500, 180_000, -1])
def test_one_element_that_is_written_through_an_old_raw_pointer_is_noticed(position, models):
    module, x = large(), torch.ones(1, 600)
    memory, fast = floats_at(module.weight), compiled(module)
    before = fast(x)
    fast(x)
    memory[position] += 9
    assert_close((fast(x) - before).sum(), torch.tensor(9.0))
    assert len(models) == 2


@pytest.mark.parametrize("row", [0, 1000, 2047])
def test_a_change_is_noticed_when_threads_share_the_checksums(row):
    module, x = nn.Linear(2100, 2048, bias=False), torch.ones(1, 2100)
    fast = compiled(module, QUICK | {"threads": 2})
    before = fast(x)
    module.weight.data[row, 7] += 9
    assert_close((fast(x) - before).sum(), torch.tensor(9.0))


def test_a_change_is_not_hidden_by_compiling_another_graph():
    module, x = large(), torch.ones(1, 600)
    fast = compiled(module, dynamic=False)
    before = fast(x)
    module.weight.data[300, 7] += 9
    fast(torch.ones(2, 600))
    assert_close((fast(x) - before).sum(), torch.tensor(9.0))


def test_a_change_is_not_lost_when_its_check_is_interrupted(monkeypatch):
    def interrupt(memory):
        raise KeyboardInterrupt

    module, x = large(), torch.ones(1, 600)
    fast = compiled(module, dynamic=False)
    before = fast(x)
    module.weight.data[300, 7] += 9
    fast(torch.ones(2, 600))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(weights, "checksum", interrupt)
        fast(x)
    assert_close((fast(x) - before).sum(), torch.tensor(9.0))


def test_weights_that_are_rewritten_unchanged_are_soon_not_read_again(models, bytes_read, tracking):
    module, x = large(), torch.ones(1, 600)
    fast = compiled(module)
    fast(x)
    module.load_state_dict(copy.deepcopy(module.state_dict()))
    assert bytes_read(fast, x) >= 1_400_000
    for _ in range(16):
        fast(x)
    assert (bytes_read(fast, x) < 10_000) == tracking
    assert len(models) == 1
    module.weight.data[300, 7] += 9
    assert_close(fast(x), module(x))


def test_trusting_versions_reads_no_weight_until_pytorch_changes_one(models, bytes_read, logged):
    module, x = large(), torch.ones(1, 600)
    fast = compiled(module, QUICK | {"trust_versions": True})
    fast(x)
    assert bytes_read(fast, x) == 0
    module.weight.mul_(1)
    assert (bytes_read(fast, x), bytes_read(fast, x), len(models)) == (1_440_000, 0, 1)
    module.load_state_dict(large().state_dict())
    assert_close(fast(x), module(x))
    assert not logged()


def test_another_weight_at_a_trusted_address_is_noticed():
    array, x = np.ones((4, 4), np.float32), torch.ones(1, 4)
    modules = [nn.Linear(4, 4, bias=False) for _ in range(2)]
    for module in modules:
        array += 1
        module.weight = nn.Parameter(torch.from_numpy(array))
        assert_close(compiled(module, QUICK | {"trust_versions": True})(x), module(x))


def test_the_model_for_a_weight_that_has_moved_is_freed(models):
    module, x = large(), torch.ones(1, 600)
    fast = compiled(module)
    fast(x)
    first = weakref.ref(models.pop())
    module.share_memory()
    assert_close(fast(x), module(x))
    gc.collect()
    assert first() is None


def test_a_weight_without_a_version_counter_is_not_trusted():
    with torch.inference_mode():
        module, x = small(), torch.randn(3, 4)
        fast = compiled(module, QUICK | {"trust_versions": True})
        fast(x)
        module[0].weight.neg_()
        assert_close(fast(x), module(x))


def test_trust_versions_is_a_truth_value():
    with pytest.raises(Exception, match="trust_versions: expected True or False"):
        compiled(small(), {"trust_versions": "no"})(torch.randn(3, 4))


def test_a_large_embedding_table_is_read_in_place(models, bytes_read):
    module, tokens = nn.Sequential(nn.Embedding(5000, 64), nn.Linear(64, 2)), torch.arange(7)
    fast = compiled(module, COMPILED)
    fast(tokens)
    module[0].weight.data[3] += 1
    assert_close(fast(tokens), module(tokens))
    assert bytes_read(fast, tokens) <= 4 * (64 * 2 + 2)
    assert [model.copies for model in models] == [0]


def test_a_weight_can_be_resized_after_a_call():
    module, x = large(), torch.ones(1, 600)
    fast = compiled(module)
    for _ in range(3):
        assert_close(fast(x), module(x))
        module.weight.untyped_storage().resize_(0)
        module.weight.untyped_storage().resize_(4 * 600 * 600)
        module.reset_parameters()


@pytest.mark.parametrize("freezing", [False, True])
def test_a_weight_that_is_transposed_where_it_lies_is_noticed(freezing):
    module, x = nn.Linear(8, 8), torch.randn(3, 8)
    with torch._inductor.config.patch(freezing=freezing):
        fast = compiled(module)
        for _ in range(3):
            for _ in range(4):
                assert_close(fast(x), module(x))
            module.weight.data = module.weight.data.t()


def from_safetensors(path):
    safetensors.torch.save_file(large().state_dict(), path)
    return safetensors.torch.load_file(path)


def from_checkpoint(path, mmap=True):
    torch.save(large().state_dict(), path)
    return torch.load(path, mmap=mmap)


@pytest.mark.parametrize(
    "read", [from_safetensors, from_checkpoint, lambda path: from_checkpoint(path, mmap=False)]
)
def test_one_changed_element_of_a_loaded_weight_is_noticed(
    read, tmp_path, models, logged, bytes_read, tracking
):
    module, x, state = large(), torch.ones(1, 600), read(tmp_path / "weights")
    module.load_state_dict(state, assign=True)
    fast = compiled(module)
    before = fast(x)
    assert (bytes_read(fast, x) < 10_000) == tracking
    assert len(models) == 1
    state["weight"][5, 7] += 9
    assert_close((fast(x) - before).sum(), torch.tensor(9.0))
    assert ("checksummed in each call" in logged()) != tracking


@pytest.mark.parametrize("mode", ["r+b", "wb"])
def test_results_follow_eager_when_a_mapped_file_is_overwritten(mode, tmp_path):
    module, x = large(), torch.ones(1, 600)
    module.load_state_dict(from_safetensors(tmp_path / "weights"), assign=True)
    fast = compiled(module)
    fast(x)
    with (tmp_path / "weights").open(mode) as file:
        file.write(safetensors.torch.save(large().state_dict()))
    assert_close(fast(x), module(x))


def in_an_array(path):
    array = np.zeros((600, 600), np.float32)
    return torch.from_numpy(array), array


def in_a_mapped_array(path):
    np.zeros((600, 600), np.float32).tofile(path)
    array = np.memmap(path, np.float32, "c", shape=(600, 600))
    return torch.from_numpy(array), array


def in_a_shared_file(path):
    array = np.memmap(path, np.float32, "w+", shape=(600, 600))
    storage = torch.UntypedStorage.from_file(str(path), True, array.nbytes)
    return torch.empty(0).set_(storage[:], 0, array.shape), array


def mapped_twice(path):
    from_safetensors(path)
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor("weight"), file.get_tensor("weight")


def with_view(weight, view):
    return weight, view(weight)


def through_a_capsule(weight):
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight))


SHARING = {
    "array": in_an_array,
    "mapped array": in_a_mapped_array,
    "shared file": in_a_shared_file,
    "mapped twice": mapped_twice,
    "numpy": lambda _: with_view(torch.zeros(600, 600), torch.Tensor.numpy),
    "dlpack": lambda _: with_view(torch.zeros(600, 600), np.from_dlpack),
    "capsule of a parameter": lambda _: with_view(large().weight, through_a_capsule),
    "numpy of a file": lambda path: with_view(from_safetensors(path)["weight"], torch.Tensor.numpy),
}


@pytest.mark.parametrize("sharing", SHARING)
def test_a_weight_stays_shared_and_one_element_written_from_outside_is_noticed(
    sharing, tmp_path, models
):
    module, x = large(), torch.ones(1, 600)
    weight, outside = SHARING[sharing](tmp_path / "weights")
    del module.weight
    module.register_buffer("weight", weight)
    fast = compiled(module)
    before = fast(x)
    fast(x)
    assert len(models) == 1
    outside[5, 7] += 9
    assert_close((fast(x) - before).sum(), torch.tensor(9.0))


@pytest.mark.parametrize("view", [torch.Tensor.numpy, np.from_dlpack])
def test_an_array_that_is_taken_after_compiling_is_watched_from_then_on(view):
    module, x = nn.Linear(4, 4), torch.ones(1, 4)
    fast = compiled(module)
    fast(x)
    array = view(module.weight.detach())
    for step in (0, 1, 1):
        array[1, 2] += step
        assert_close(fast(x), module(x))


def test_weights_that_are_tied_and_untied():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(3, 4)
    first, second = module
    fast = compiled(module)
    for change in (
        lambda: None,
        lambda: setattr(second.weight, "data", first.weight.data),
        lambda: first.weight.data[1].neg_(),
        lambda: setattr(second, "weight", first.weight),
        lambda: first.weight.data[2].neg_(),
        lambda: setattr(second, "weight", nn.Parameter(torch.randn(4, 4))),
    ):
        change()
        assert_close(fast(x), module(x))


def test_weights_that_keep_changing_stop_being_compiled_in(models, logged):
    module, x = small(), torch.randn(3, 4)
    fast = compiled(module)
    for _ in range(8):
        module[0].weight.add_(0.1)
        assert_close(fast(x), module(x))
    assert len(models) == 4
    assert "keep changing" in logged()


def test_two_modules_of_one_class_keep_their_own_weights(models):
    modules, x = [small(), small()], torch.randn(3, 4)
    fast = [*map(compiled, modules)]
    for n in (0, 1, 0, 1):
        assert_close(fast[n](x), modules[n](x))
    assert len(models) == 2


def test_a_result_that_a_module_keeps_as_a_cache_is_not_read_in_each_call(bytes_read, tracking):
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.cache = nn.Parameter(torch.randn(512)), {}

        def forward(self, x):
            if not self.cache:
                self.cache["bias"] = self.table.outer(self.table)
            return x + self.cache["bias"]

    module, x = Caching(), torch.randn(512)
    fast = compiled(module)
    for _ in range(3):
        assert_close(fast(x), x + module.table.outer(module.table))
    assert (bytes_read(fast, x) < 10_000) == tracking
