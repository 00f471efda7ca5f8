import random

import pytest

from ulna.ir.dims import Symbol
from ulna.memory.plan import Block, Plan, plan, validate


def network(seed, size=lambda rng: rng.choice([1, 3, 6, 24, 96]) * rng.choice([49, 196, 784])):
    """A chain with some skip connections."""
    rng = random.Random(seed)
    return [Block(size(rng), n, n + rng.choice([1, 1, 1, 1, 3, 8])) for n in range(80)]


@pytest.mark.parametrize("seed", range(30))
def test_static_plans_are_safe_and_tight(seed):
    result = plan(network(seed))
    validate(result)
    assert result.peak <= result.size <= 1.15 * result.peak


def test_the_memory_freed_last_is_used_first():
    blocks = [Block(64, 0, 0), Block(64, 0, 9), Block(64, 0, 1), Block(64, 0, 9), Block(64, 2, 3)]
    offsets = plan(blocks).offsets
    assert offsets[4] == offsets[2]


def test_very_many_live_blocks():
    rng = random.Random(0)
    validate(plan([Block(rng.randrange(999), n, n + rng.randrange(5000)) for n in range(10_000)]))


def test_no_blocks_and_empty_blocks():
    assert (plan([]).size, plan([]).peak) == (0, 0)
    assert plan([Block(0, 0, 1), Block(1, 1, 1)]).size == 64


@pytest.mark.parametrize("seed", range(4))
def test_symbolic_plans_hold_at_any_size(seed):
    batch, length = Symbol("batch"), Symbol("length")
    b, n = batch.expr, length.expr
    result = plan(network(seed, lambda rng: rng.choice([b * n * 1536, b * n * n * 48, b * 5, 70])))
    for sizes in ({batch: 0, length: 3}, {batch: 1, length: 7}, {batch: 32, length: 256}):
        validate(result, sizes)
        assert result.at(sizes).peak <= result.at(sizes).size <= 2.5 * result.at(sizes).peak
    assert Plan((), (), result.peak).at(sizes).size == result.at(sizes).peak


def test_a_dynamic_batch_packs_as_tightly_as_a_static_one():
    batch, one = Symbol("batch"), [block._replace(size=64 * block.size) for block in network(0)]
    result = plan([block._replace(size=batch.expr * block.size) for block in one])
    validate(result, {batch: 7})
    assert result.size == batch.expr * plan(one).size


@pytest.mark.parametrize(
    ("offsets", "fault"), [((0, 64), "overlap"), ((0, 130), "misaligned"), ((0, 192), "outside")]
)
def test_the_validator_finds_faults(offsets, fault):
    with pytest.raises(ValueError, match=fault):
        validate(Plan((Block(128, 0, 1), Block(100, 1, 2)), offsets, 256))
