"""Changed GGUF files and configurations load and run, or are refused with a foreseen error.

python -m tests.language.test_mutations 20000
"""

import collections
import json
import struct
import sys
import tempfile
from functools import partial
from pathlib import Path
from random import Random

import gguf
import pytest

import ulna
from tests.language.models import TOKENIZER, llama, save_folder, save_gguf
from tests.safety.confinement import confined
from tests.safety.mutations import HUGE, LARGE, REALS, SMALL
from tests.safety.trial import SOUND, Outcome, judged

SECONDS = 10
ODD = (*SMALL, *LARGE, *REALS, "", "yarn", True, None, [1, 2], ["a"])
ROPE = {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0, "rope.freq_base": 100.0}
OTHER_KEYS = ("attention.key_length", "attention.sliding_window", "rope.dimension_count")
CONFIG_KEYS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "rope_theta", "rope_scaling", "rms_norm_eps", "max_position_embeddings"),
    *("partial_rotary_factor", "eos_token_id", "model_type", "rope_parameters"),
)


def save_seed(path, random=None):
    metadata, tensors = llama(layers=1)
    metadata |= TOKENIZER | {f"llama.{key}": value for key, value in ROPE.items()}
    if random:
        keys = [*metadata, *(f"llama.{key}" for key in OTHER_KEYS)]
        metadata[random.choice(keys)] = random.choice(ODD)
    return save_gguf(path, metadata, tensors, formats={"ffn": "Q4_0", "output": "Q8_0"})


def field_offsets(path):
    """Where the file's counts, types, lengths, sizes and offsets are."""
    file, offsets = gguf.GGUFReader(path), []
    for field in (*file.fields.values(), *(tensor.field for tensor in file.tensors)):
        at = field.offset
        for part in field.parts[:7]:
            offsets.append(at)
            at += part.nbytes
    return offsets


def mutated(folder, seed, offsets, number):
    random, path = Random(number), folder / "changed.gguf"
    if number % 4 == 0:
        return save_seed(path, random)
    if number % 4 == 1:
        value = random.choice((*ODD, *HUGE, {"type": random.choice(("yarn", "llama3", 1))}))
        config = json.loads((folder / "config.seed").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | {random.choice(CONFIG_KEYS): value})
        )
        return folder
    data, at = bytearray(seed), random.choice(offsets)
    if number % 20 == 2:
        del data[random.choice((at, random.randrange(len(data)))) :]
    elif number % 4 == 2:
        data[at + random.randrange(4)] ^= 1 << random.randrange(8)
    else:
        packed = struct.pack("<q", random.choice((*SMALL, *LARGE, *HUGE)))[: random.choice((4, 8))]
        data[at : at + len(packed)] = packed
    path.write_bytes(data)
    return path


def attempt(make, number, announce):
    source = make(number)
    try:
        lm = ulna.LanguageModel(source, threads=1, cache_dir=False)
        lm.forward([1])
        list(lm.generate("ab é<s>", max_tokens=2))
    except Exception as error:
        return judged(error)
    return Outcome("ran")


def outcomes(folder, count):
    (save_folder(folder) / "config.json").rename(folder / "config.seed")
    seed = save_seed(folder / "seed.gguf")
    # What the children inherit, they need not each import.
    list(ulna.LanguageModel(seed, threads=1, cache_dir=False).generate("a", max_tokens=1))
    make = partial(mutated, folder, seed.read_bytes(), field_offsets(seed))
    return confined(partial(attempt, make), range(count), SECONDS, Outcome)


@pytest.mark.slow
def test_a_mutated_model_runs_or_is_refused(tmp_path):
    found = list(outcomes(tmp_path, 100))
    assert {n: outcome for n, outcome in enumerate(found) if outcome.kind not in SOUND} == {}
    counts = collections.Counter(outcome.kind for outcome in found)
    assert min(counts["ran"], counts["refused"]) > 5


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = list(outcomes(Path(scratch), int(sys.argv[1])))
    faults = [(n, *outcome) for n, outcome in enumerate(results) if outcome.kind not in SOUND]
    print(*faults, collections.Counter(outcome.kind for outcome in results), sep="\n")
    sys.exit(bool(faults))
