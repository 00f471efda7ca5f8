"""KV caches are updated in place: as state, and when one buffer is both an input and an output."""

import mmap
from pathlib import Path

import numpy as np
import pytest

import ulna
import ulna.onnxruntime as ort
from tests.support.onnx_operator import session
from tests.support.onnx_text import load, parsed
from ulna.errors import InputError
from ulna.ir.types import INT32
from ulna.ops.indexing import Scatter

ROWS, WIDTH = 1024, 64
STATM = Path("/proc/self/statm")
SCATTER = """
    step (float[1,8,4] past, float[1,2,4] new, int64[1] start)
        => (float[1,8,4] present, float[1,8,4] y) {
        present = TensorScatter(past, new, start)
        y = Neg(%s)
    }"""


def cache_model(combine="set", reads_old=False, rows=ROWS, dtype=np.float32, **options):
    """Writes rows of a cache, counts its runs, and then looks up a row."""
    b = ulna.Builder()
    new, slots = b.input("new", ["n", WIDTH], dtype), b.input("slots", ["n"], INT32)
    cache, runs = b.state("cache", np.broadcast_to(dtype(0), (rows, WIDTH))), b.state("runs", 0.0)
    updated = b.apply(Scatter(0, combine), cache, new, slots)
    b.update(cache, updated)
    b.update(runs, runs + 1)
    row = b.gather(cache if reads_old else updated, b.input("wanted", [], INT32))
    return ulna.compile(b.build(row=row), threads=1, specialize=False, **options)


def step(model, value, slots, wanted, dtype=np.float32):
    new = np.full((len(slots), WIDTH), value, dtype)
    return model.run(new, np.array(slots, np.int32), np.array(wanted, np.int32))["row"][0]


def address(model):
    return model._state.current[0].ctypes.data


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_cache_stays_where_it_is(dtype):
    model = cache_model(dtype=dtype)
    where = address(model)
    for n in range(1, 5):
        assert step(model, n, [n, n + 100][: 1 + n // 4], n - 1, dtype) == n - 1
        assert address(model) == where
    assert model.state["cache"][[1, 2, 3, 4, 5, 104], 0].tolist() == [1, 2, 3, 4, 0, 4]
    assert (model.state["runs"], model.previous_state["runs"]) == (4, 3)
    model.profile(np.ones((1, WIDTH), dtype), np.array([9], np.int32), np.array(0, np.int32))
    assert step(model.clone(), 7, [0], 1, dtype) == step(model, 7, [0], 9, dtype) == 0


@pytest.mark.skipif(not STATM.exists(), reason="it reads Linux's /proc")
def test_unused_capacity_takes_no_memory():
    def resident():
        return int(STATM.read_text().split()[1]) * mmap.PAGESIZE

    model = cache_model(rows=1 << 19)
    before = resident()
    other = model.clone()
    assert [step(other, 1, [n], 0) for n in range(3)] == [1, 1, 1]
    assert resident() - before < 16 << 20


def test_a_failed_run_can_be_repeated():
    model = cache_model()
    step(model, 1, [0, 1], 0)
    step(model, 2, [1, 2], 0)
    with pytest.raises(InputError):
        step(model, 3, [3, ROWS], 0)
    assert model.state["runs"] == 2
    assert step(model, 3, [3, 4], 3) == 3
    assert model.state["cache"][:6, 0].tolist() == [1, 2, 2, 3, 3, 0]


@pytest.mark.parametrize("form", [{"combine": "add"}, {"reads_old": True}, {"rows": 8}])
def test_other_states_survive_a_failed_run_whole(form):
    model = cache_model(**form)
    for _ in range(3):
        first = step(model, 1, [0], 0)
    before = model.state
    with pytest.raises(InputError):
        step(model, 5, [0], ROWS)
    np.testing.assert_equal(model.state, before)
    assert first == (3 if "combine" in form else 1)
    assert step(model, 9, [1], 1) == (0 if "reads_old" in form else 9)


@pytest.mark.parametrize(("read", "copies"), [("present", 0), ("past", 1)])
def test_an_output_may_be_its_input(read, copies):
    model = load(parsed(SCATTER % read, 24))
    cache, new = np.zeros((1, 8, 4), np.float32), np.ones((1, 2, 4), np.float32)
    for n in range(3):
        old = cache.copy()
        y = model.run(cache, new, np.array([2 * n]), out={"present": cache})["y"]
        assert cache[0, :, 0].tolist() == [1] * (2 * n + 2) + [0] * (6 - 2 * n)
        np.testing.assert_array_equal(y, -(cache if read == "present" else old))
    assert model.copies == 3 * copies


def test_memory_that_only_overlaps_is_not_updated_in_place():
    model, memory = load(parsed(SCATTER % "present", 24)), np.arange(40, dtype=np.float32)
    past, present = (memory[n : n + 32].reshape(1, 8, 4) for n in (0, 4))
    wanted = past[:, [0, 1, 2, 0, 1, 5, 6, 7]]
    model.run(past, past[:, :2].copy(), np.array([3]), out={"present": present})
    np.testing.assert_array_equal(present, wanted)
    # The update is read from the buffer that it is written to.
    wanted = past[:, [0, 0, 1, 3, 4, 5, 6, 7]]
    model.run(past, past[:, :2], np.array([1]), out={"present": past})
    np.testing.assert_array_equal(past, wanted)


def decoder(layers):
    caches = [f"{kind}{n}" for n in range(layers) for kind in "kv"]
    pasts = ", ".join(f"float[1,1,rows,16] past_{name}" for name in caches)
    presents = ", ".join(f"float[1,1,all,16] {name}" for name in caches)
    nodes = "\n".join(
        f"""x{n + 1}, k{n}, v{n} = com.microsoft.GroupQueryAttention<num_heads=3, kv_num_heads=1>
            (x{n}, key, value, past_k{n}, past_v{n}, last, total)"""
        for n in range(layers)
    )
    inputs = "float[1,n,48] x0, float[1,n,16] key, float[1,n,16] value, int32[1] last, int32 total"
    model = parsed(f"step ({inputs}, {pasts}) => (float[1,n,48] x{layers}, {presents}) {{{nodes}}}")
    model.opset_import.add(domain="com.microsoft", version=1)
    return model.SerializeToString(), caches


def test_group_query_attention_shares_its_buffers_through_io_binding():
    content, caches = decoder(3)
    ours, peer, rng = ort.InferenceSession(content), session(content), np.random.default_rng(0)
    buffers = {name: np.full((1, 1, 64, 16), np.nan, np.float32) for name in caches}
    pasts, total = {f"past_{name}": np.zeros((1, 1, 0, 16), np.float32) for name in caches}, 0
    for length in (20, 1, 1):
        total += length
        widths = {"x0": 48, "key": 16, "value": 16}
        feed = {k: rng.standard_normal((1, length, n), np.float32) for k, n in widths.items()}
        feed |= {"last": np.array([total - 1], np.int32), "total": np.array(total, np.int32)}
        binding = ours.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("x3")
        for name, buffer in buffers.items():
            binding.bind_input(
                f"past_{name}", "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data
            )
            binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(buffer))
        ours.run_with_iobinding(binding)
        wanted, *presents = peer.run(None, feed | pasts)
        pasts = dict(zip(pasts, presents, strict=True))
        np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], wanted, atol=1e-5)
        for buffer, present in zip(buffers.values(), presents, strict=True):
            np.testing.assert_array_equal(buffer[:, :, :total], present)
            assert np.isnan(buffer[:, :, total:]).all()
    assert ours.ulna_model.copies == 0
