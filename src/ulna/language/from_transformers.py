"""A checkpoint from the `config.json` and safetensors files that transformers saves."""

from __future__ import annotations

import json
import math
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.gguf import Tensor
from ulna.formats.sniffing import describe_unknown_file
from ulna.ir.conditions import require
from ulna.ir.types import Array, as_dtype
from ulna.language import rotary
from ulna.language.checkpoint import (
    ARCHITECTURES,
    Checkpoint,
    LayerAttention,
    unknown_architecture,
)
from ulna.language.fields import Fields
from ulna.language.rotary import Rotary
from ulna.language.weights import as_float32, of_float32
from ulna.limits import check_tensor
from ulna.ops.gguf import FLOAT_FORMATS

# The format allows no more bytes of JSON.
_LONGEST_HEADER = 100_000_000
_QWEN = {"max_position_embeddings": 32_768, "sliding_window": 4096, "num_key_value_heads": 32}
_GEMMA = {
    "hidden_size": 2304,
    "num_hidden_layers": 26,
    "head_dim": 256,
    "sliding_window": 4096,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
# For each `model_type`, its architecture, and the values that its `config.json` may leave out.
_MODEL_TYPES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"max_position_embeddings": 2048}),
    "mistral": ("llama", {"sliding_window": 4096, "num_key_value_heads": 8}),
    "smollm3": ("smollm3", {"rope_theta": 2e6, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", _QWEN),
    "qwen3": ("qwen3", _QWEN | {"head_dim": 128}),
    "gemma3": ("gemma3", _GEMMA),
    "gemma3_text": ("gemma3", _GEMMA),
    "phi3": ("phi3", {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}),
}
_OUTER_NAMES = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
_LAYER_NAMES = {
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_output",
    "mlp.gate_up_proj": "ffn_up",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
}
_GEMMA_LAYER_NAMES = _LAYER_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_TENSOR_NAME = re.compile(r"(?:(?:language_)?model\.)*(?:layers\.(\d+)\.)?(.*)\.(weight|bias)")
# Gemma 3's image encoder, and a buffer that old checkpoints saved.
_UNUSED = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq")


def architecture_of(config: Fields) -> str:
    """The name of the architecture, if it is one that Ulna runs."""
    if (model_type := config.text("model_type")) not in _MODEL_TYPES:
        raise unknown_architecture(model_type, _MODEL_TYPES)
    if "quantization_config" in config:
        method = config.section("quantization_config").text("quant_method", "another library")
        raise UnsupportedError(
            f"the weights are quantized by {method:.40}; use a GGUF file, or the float model with "
            "weights='int4' or 'int8'"
        )
    return _MODEL_TYPES[model_type][0]


def read_checkpoint(config: Fields, shards: Iterable[bytes], context: int) -> Checkpoint:
    """`context` is the KV cache's capacity, on which LongRoPE's frequencies depend."""
    name, model_type = architecture_of(config), config.text("model_type")
    text_config = config.section("text_config") if model_type == "gemma3" else config
    fields = Fields({**_MODEL_TYPES[model_type][1], **text_config.values}, config.origin)
    expected = "gelu_pytorch_tanh" if ARCHITECTURES[name].gelu else "silu"
    activation = fields.text("hidden_activation" if name == "gemma3" else "hidden_act", expected)
    if activation != expected:
        raise UnsupportedError(f"{model_type} must use {expected}, not {activation!r:.40}")
    if fields.flag("use_bidirectional_attention", False):
        raise UnsupportedError(f"this {model_type!r} is an encoder: its attention is not causal")

    tensors = dict(_renamed(name, (item for shard in shards for item in _read_shard(shard))))
    if "output.weight" not in tensors:
        is_tied = fields.flag("tie_word_embeddings", False)
        require(is_tied, "lm_head.weight is missing, and config.json does not tie it")
    count, width = fields.integer("num_hidden_layers"), fields.integer("hidden_size")
    require(count <= len(tensors), f"{len(tensors)} tensors are too few for {count} layers")
    heads = fields.integer("num_attention_heads")
    head_size = fields.integer("head_dim", width // heads)
    scaled, trained = _rotary(fields, "full_attention", head_size, context)
    local = (
        _rotary(fields, "sliding_attention", head_size, context)[0] if name == "gemma3" else None
    )
    layers = [
        LayerAttention((local if window else None) or scaled, window)
        for window in _windows(fields, model_type, count)
    ]
    if name == "smollm3":
        rotates = fields.numbers("no_rope_layers", count)
        layers = [x if rotates[n] else x._replace(rotary=None) for n, x in enumerate(layers)]
    return Checkpoint(
        architecture=name,
        width=width,
        heads=heads,
        kv_heads=fields.integer("num_key_value_heads", heads),
        head_size=head_size,
        norm_epsilon=fields.real("rms_norm_eps", 1e-6),
        attention_scale=fields.real("query_pre_attn_scalar", head_size) ** -0.5,
        logit_softcap=fields.real("final_logit_softcapping", 0.0),
        trained_context=trained,
        layers=tuple(layers),
        tensors=tensors,
    )


def _windows(fields: Fields, model_type: str, count: int) -> list[int | None]:
    is_optional = model_type in ("qwen2", "qwen3", "smollm3")
    if model_type == "llama" or (is_optional and not fields.flag("use_sliding_window", False)):
        return [None] * count
    if "layer_types" in fields:
        slides = [kind == "sliding_attention" for kind in fields.texts("layer_types")]
        require(len(slides) == count, f"layer_types must list {count} layers")
    elif is_optional:
        slides = [n >= fields.integer("max_window_layers", 28, least=0) for n in range(count)]
    elif model_type.startswith("gemma3"):
        slides = [(n + 1) % fields.integer("sliding_window_pattern", 6) > 0 for n in range(count)]
    else:
        slides = [True] * count
    window = fields.integer("sliding_window", 0, least=0) or None
    return [window if each else None for each in slides]


def _rotary_parameters(fields: Fields, layer_type: str) -> Fields:
    """transformers 5 keeps these together, where earlier versions spread them over the config."""
    outer = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    older = {key: fields.get(key) for key in outer} | dict(fields.section("rope_scaling").values)
    if layer_type == "sliding_attention":
        older = {"rope_theta": fields.get("rope_local_base_freq")}
    newer = fields.section("rope_parameters")
    if "full_attention" in newer:
        newer = newer.section(layer_type)
    return Fields(older | dict(newer.values), f"the rotary parameters in {fields.origin}")


def _rotary(fields: Fields, layer_type: str, head_size: int, context: int) -> tuple[Rotary, int]:
    """The rotary embedding, and the longest context that it is meant for."""
    rope = _rotary_parameters(fields, layer_type)
    kind = rope.text("rope_type", rope.text("type", "default"))
    size = int(head_size * min(rope.real("partial_rotary_factor", 1.0), 1))
    base, trained = rope.real("rope_theta", 10_000), fields.integer("max_position_embeddings")
    original = rope.integer("original_max_position_embeddings", trained)
    factor, frequencies = rope.real("factor", trained / original), rotary.unscaled(size, base)
    # Dynamic scaling changes nothing within the trained context.
    if kind in ("default", "dynamic"):
        return Rotary(frequencies), trained
    if kind == "linear":
        return Rotary(frequencies / factor), trained
    if kind == "llama3":
        low, high = rope.real("low_freq_factor"), rope.real("high_freq_factor")
        return Rotary(rotary.llama3(frequencies, factor, original, low, high)), trained
    if "long_factor" in rope:
        key = "long_factor" if min(context, trained) > original else "short_factor"
        magnitude = rope.real("attention_factor", rotary.longrope_magnitude(factor, original))
        return Rotary(rotary.divided(frequencies, rope.numbers(key, size // 2)), magnitude), trained
    if kind == "yarn" and rope.flag("truncate", True):
        fast, slow = rope.real("beta_fast", 32), rope.real("beta_slow", 1)
        magnitude = rotary.yarn_magnitude(factor)
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            magnitude = rotary.yarn_magnitude(factor, rope.real("mscale"))
            magnitude /= rotary.yarn_magnitude(factor, rope.real("mscale_all_dim"))
        frequencies = rotary.yarn(size, base, factor, original, fast, slow)
        extended = max(trained, int(original * factor))
        return Rotary(frequencies, rope.real("attention_factor", magnitude)), extended
    raise UnsupportedError(f"the rotary scaling {kind!r:.40} is not supported as it is configured")


def _read_shard(content: bytes) -> Iterator[tuple[str, Tensor]]:
    """Views of `content`. The safetensors library would copy every tensor."""
    if content[8:9] != b"{":
        raise ModelError(f"the weights are not safetensors: {describe_unknown_file(content)}")
    start = 8 + int.from_bytes(content[:8], "little")
    try:
        require(start <= min(len(content), _LONGEST_HEADER), "its header is too long")
        entries = json.loads(content[8:start])
        entries.pop("__metadata__", None)
        stored = _tensor_bytes(entries, np.frombuffer(content, np.uint8)[start:])
    except (ModelError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"a safetensors file is cut short or damaged: {error!s:.200}") from None
    for name, (dtype, shape, data) in stored.items():
        if _UNUSED.fullmatch(name):
            continue
        if (format := dtype.lower()) not in FLOAT_FORMATS:
            raise UnsupportedError(f"{name:.80} is {dtype:.20}, not F32, F16 or BF16")
        require(shape and 0 not in shape, f"the tensor {name!r:.80} is a scalar, or empty")
        itemsize = as_dtype(FLOAT_FORMATS[format]).itemsize
        check_tensor(shape, itemsize)
        is_whole = math.prod(shape) * itemsize == data.size
        require(is_whole, f"a safetensors file is damaged: {name!r:.80} does not fill its bytes")
        aligned = data.copy() if data.ctypes.data % itemsize else data
        yield name, Tensor(format, shape, aligned.reshape(*shape[:-1], -1))


def _tensor_bytes(
    entries: dict[str, Any], data: Array
) -> dict[str, tuple[str, tuple[int, ...], Array]]:
    """Each tensor's dtype, shape and bytes. The format requires them to tile `data` exactly."""
    stored, position = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        begin, end = map(operator.index, entry["data_offsets"])
        require(position == begin <= end, "its tensors overlap, or leave a gap")
        shape, position = tuple(map(operator.index, entry["shape"])), end
        stored[name] = str(entry["dtype"]), shape, data[begin:end]
    require(position == data.size, f"its tensors take {position} bytes, and it has {data.size}")
    return stored


def _renamed(
    architecture: str, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """The tensors as a GGUF file would hold them. Unknown ones keep their names."""
    is_gemma = architecture == "gemma3"
    for name, tensor in tensors:
        if match := _TENSOR_NAME.fullmatch(name):
            layer, module, kind = match.groups()
            inner = (_GEMMA_LAYER_NAMES if is_gemma else _LAYER_NAMES).get(module)
            if layer is None and module in _OUTER_NAMES:
                name = f"{_OUTER_NAMES[module]}.{kind}"
            elif layer is not None and inner:
                name = f"blk.{layer}.{inner}.{kind}"
        # Gemma stores a norm's gain as its difference from 1.
        is_offset = is_gemma and name.endswith("_norm.weight")
        yield name, of_float32(as_float32(tensor) + 1) if is_offset else tensor
