"""Small language models, as GGUF files and as transformers folders."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

from ulna.language.tokenizer import _bytes_by_character

CHARACTERS = {byte: character for character, byte in _bytes_by_character().items()}
# A byte's id is its value.
TOKENS = [CHARACTERS[byte] for byte in range(256)] + ["<|im_start|>", "<|im_end|>", "<s>", "ab"]
START, END, BOS, AB = range(256, 260)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [1] * 256 + [3, 3, 3, 1],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": BOS,
    "tokenizer.ggml.eos_token_id": END,
    "tokenizer.chat_template": TEMPLATE,
}


def save_gguf(path, metadata, tensors, architecture="llama", formats=None, **options):
    """`formats` has the type of each matrix that is not F32, by a word in its name."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if type(value) is int and 0 <= value < 2**32:
            writer.add_uint32(key, value)  # llama.cpp takes no other type.
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        kinds = [kind for word, kind in (formats or {}).items() if word in name]
        kind = gguf.GGMLQuantizationType[kinds[0] if kinds and tensor.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(np.float32(tensor), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama(width=32, layers=2, seed=0):
    """The metadata and random tensors of a Llama with heads of 16."""
    random = np.random.default_rng(seed)
    shapes = {"token_embd": (len(TOKENS), width), "output_norm": width}
    shapes["output"] = shapes["token_embd"]
    for n in range(layers):
        block = {
            **dict.fromkeys(("attn_norm", "ffn_norm"), width),
            **dict.fromkeys(("attn_q", "attn_output"), (width, width)),
            **dict.fromkeys(("attn_k", "attn_v"), (16, width)),
            **dict.fromkeys(("ffn_gate", "ffn_up"), (64, width)),
            "ffn_down": (width, 64),
        }
        shapes |= {f"blk.{n}.{name}": shape for name, shape in block.items()}
    tensors = {f"{k}.weight": random.normal("norm" in k, 0.25, x) for k, x in shapes.items()}
    metadata = {
        "llama.block_count": layers,
        "llama.context_length": 1024,
        "llama.embedding_length": width,
        "llama.attention.head_count": width // 16,
        "llama.attention.head_count_kv": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    return metadata, tensors


def save_random_model(path, changes=None, seed=0, **options):
    """A model that never ends its text."""
    metadata, tensors = llama(seed=seed)
    tensors["output.weight"][END] = 0
    return save_gguf(path, metadata | TOKENIZER | (changes or {}), tensors, **options)


def save_scripted_model(path, *scripts):
    """A model in which each token of a script is followed by the next, and any other ends."""
    metadata, tensors = llama(width=272, layers=1)
    for name, tensor in tensors.items():
        tensor[...] = "norm" in name
    tensors["token_embd.weight"] = np.eye(len(TOKENS), 272)
    tensors["output.weight"][END] = 1
    for script in scripts:
        tensors["output.weight"][list(script[1:]), list(script[:-1])] = 2
    return save_gguf(path, metadata | TOKENIZER, tensors)


def save_folder(folder, dtype=np.float32, **changes):
    """A transformers folder of a random Llama, with the same tokens as the GGUF files."""
    _, tensors = llama()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    modules = ["input_layernorm", "post_attention_layernorm"]
    modules += [f"self_attn.{x}_proj" for x in "qkvo"]
    modules += [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    keys = [f"model.layers.{n}.{module}" for n in range(2) for module in modules]
    keys += ["model.embed_tokens", "model.norm", "lm_head"]
    folder.mkdir(exist_ok=True)
    weights = {f"{k}.weight": tensors[f"{names.get_name(k)}.weight"].astype(dtype) for k in keys}
    save_file(weights, folder / "model.safetensors")
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    files = {
        "config": {
            "model_type": "llama",
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "eos_token_id": END,
            **changes,
        },
        "tokenizer": {
            "version": "1.0",
            "added_tokens": [
                {"id": n, "content": TOKENS[n], "special": True, **flags} for n in (START, END, BOS)
            ],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {
                "type": "BPE",
                "vocab": {text: n for n, text in enumerate(TOKENS)},
                "merges": ["a b"],
            },
        },
        "tokenizer_config": {"chat_template": TEMPLATE, "bos_token": {"content": "<s>"}},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
