"""Each architecture beside transformers and llama.cpp, on small models with random weights."""

import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import ulna
from tests.language.models import save_gguf
from tests.language.transformers_models import CASES
from tests.support.resources import clients_python


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, script = (
        tmp_path_factory.mktemp("saved"),
        Path(__file__).with_name("transformers_models.py"),
    )
    subprocess.run([clients_python(), script, folder], check=True)
    return folder


def assert_agrees(source, folder):
    tokens, logits = np.load(folder / "expected.npz").values()
    lm = ulna.LanguageModel(source)
    for start, end in ((0, 21), (21, 22), (22, 39), (39, 40)):
        np.testing.assert_allclose(lm.forward(tokens[start:end]), logits[end - 1], atol=1e-4)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_folder_agrees_with_transformers(saved, name):
    assert_agrees(saved / name, saved / name)


def rope_factors(scaling, base, size):
    """The tensors in which GGUF holds a scaling that it has no keys for."""
    if "long_factor" in scaling:
        return {
            f"rope_factors_{x}.weight": np.array(scaling[f"{x}_factor"]) for x in ("long", "short")
        }
    if scaling.get("rope_type") != "llama3":
        return {}
    turns = 32 * base ** -(np.arange(0, size, 2) / size) / (2 * np.pi)
    return {"rope_freqs.weight": 1 / np.interp(turns, [1, 4], [1 / 8, 1])}


def as_gguf(folder, path):
    """Convert by llama.cpp's conventions."""
    config = json.loads((folder / "config.json").read_text())
    name = {"mistral": "llama", "gemma3_text": "gemma3"}.get(kind := config["model_type"], kind)
    scaling, size = config.get("rope_scaling") or {}, config.get("head_dim", 16)
    is_keyed = scaling.get("rope_type") in ("linear", "yarn")
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
        "final_logit_softcapping": config.get("final_logit_softcapping"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config.get("sliding_window"),
        "rope.dimension_count": int(size * config.get("partial_rotary_factor", 1)),
        "rope.freq_base": config["rope_theta"],
        "rope.scaling.type": scaling["rope_type"] if is_keyed else None,
        "rope.scaling.factor": scaling["factor"] if is_keyed else None,
        "rope.scaling.original_context_length": 32,
        "rope.scaling.attn_factor": 1.6**0.5 if "long_factor" in scaling else None,
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], keys["block_count"])
    tensors = rope_factors(scaling, config["rope_theta"], size)
    for shard in folder.glob("*.safetensors"):
        for key, x in load_file(shard).items():
            if name in ("llama", "smollm3") and key.split(".")[-2] in ("q_proj", "k_proj"):
                x = x.reshape(len(x) // size, 2, size // 2, -1).swapaxes(1, 2).reshape(x.shape)
            is_offset = name == "gemma3" and "norm" in key
            tensors[names.get_name(key, (".weight", ".bias"))] = x + is_offset
    metadata = {f"{name}.{key}": x for key, x in keys.items()} | {"tokenizer.ggml.model": "none"}
    return save_gguf(path, metadata, tensors, name)


# GGUF does not record Qwen's sliding window.
@pytest.mark.parametrize("name", [name for name in CASES if name != "qwen2-window"])
def test_a_gguf_file_agrees_with_transformers(saved, name, tmp_path):
    assert_agrees(as_gguf(saved / name, tmp_path / "model.gguf"), saved / name)


# llama.cpp ignores these models' sliding windows, so the text must fit in one.
SHORT_TEXTS = {"mistral": 8, "phi3": 8, "qwen2-window": 8}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_gguf_file_agrees_with_llama_cpp(saved, name, tmp_path):
    # It takes minutes to compile, so even CI may lack it.
    api = pytest.importorskip("llama_cpp")
    path = as_gguf(saved / name, tmp_path / "model.gguf")
    tokens = np.load(saved / name / "expected.npz")["tokens"][: SHORT_TEXTS.get(name)].tolist()
    options = api.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = 256, 1, 1
    options.type_k = options.type_v = api.GGML_TYPE_F32
    options.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
    model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
    assert model
    context, ids = (
        api.llama_init_from_model(model, options),
        (api.llama_token * len(tokens))(*tokens),
    )
    assert api.llama_decode(context, api.llama_batch_get_one(ids, len(tokens))) == 0
    found = ulna.LanguageModel(path).forward(tokens)
    expected = np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), found.shape).copy()
    api.llama_free(context)
    api.llama_model_free(model)
    # llama.cpp's GELU is a table of float16.
    np.testing.assert_allclose(found, expected, atol=5e-3 if name == "gemma3" else 1e-4)


@pytest.mark.parametrize("name", ["llama3", "gemma3", "phi3-longrope"])
def test_the_rotary_parameters_of_transformers_5_are_read(saved, name, tmp_path):
    for path in (saved / name).iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    config = json.loads((tmp_path / "config.json").read_text())
    rope = {"rope_theta": config.pop("rope_theta"), **config.pop("rope_scaling")}
    if name == "gemma3":
        local = {"rope_type": "default", "rope_theta": config.pop("rope_local_base_freq")}
        rope = {"full_attention": rope, "sliding_attention": local}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_parameters": rope}))
    assert_agrees(tmp_path, saved / name)
