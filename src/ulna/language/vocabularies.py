"""A model's tokenizer and chat template, from GGUF metadata or from a transformers folder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.language.fields import Fields
from ulna.language.tokenizer import SPACE_MARK, Vocabulary, make_vocabulary
from ulna.limits import DESCRIPTION_BYTES

# GGUF's token types.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_TURN_TOKENS = ("<start_of_turn>", "<end_of_turn>", "<|im_start|>", "<|im_end|>", "<|endoftext|>")

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3", "falcon3")
_TEKKEN_NAMES = ("tekken", "pixtral")
# GGUF stores only a name for the regular expressions that split text before BPE.
_PRE_TOKENIZERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*_LLAMA3_NAMES, "smaug-bpe", "dbrx"), (_words(r"\p{N}{1,3}"),)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_words(r"\p{N}"),)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(_TEKKEN_NAMES, (_cased_words(r"\p{N}"),)),
    **dict.fromkeys(("gpt-2", "olmo", "mpt"), (_GPT2,)),
    "gpt-4o": (_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?"),),
    "default": (r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"),
}


def from_gguf(metadata: Mapping[str, Any]) -> Vocabulary:
    fields = Fields(metadata, "the GGUF file", "tokenizer.ggml.")
    kind = fields.text("model")
    if kind not in ("gpt2", "llama"):
        raise UnsupportedError(f"the tokenizer {kind!r:.40} is neither BPE nor SentencePiece")
    tokens = fields.texts("tokens")
    types = [_NORMAL] * len(tokens)
    if "token_type" in fields:
        types = fields.numbers("token_type", len(tokens)).tolist()
    ids = {"bos": 1, "eos": 2} if kind == "llama" else {}
    for role in ("bos", "eos", "eot", "eom"):
        if f"{role}_token_id" in fields:
            ids[role] = fields.integer(f"{role}_token_id", least=0)
    if max(ids.values(), default=0) >= len(tokens):
        raise ModelError(f"the special tokens {ids} are not all among the {len(tokens)} tokens")

    vocab = {text: token for token, text in enumerate(tokens)}
    # Some converters leave these marked as ordinary text.
    for token in (*ids.values(), *(vocab[text] for text in _TURN_TOKENS if text in vocab)):
        types[token] = _CONTROL
    definition = _byte_level(fields, vocab) if kind == "gpt2" else _sentencepiece(fields, vocab)
    # Phi-3's tokens take up the whitespace that follows them, which GGUF has no key for.
    is_phi3 = kind == "llama" and str(metadata.get("general.architecture")) == "phi3"
    definition["added_tokens"] = [
        {
            "id": token,
            "content": text,
            "special": types[token] != _USER_DEFINED,
            **dict.fromkeys(("single_word", "lstrip", "normalized"), False),
            "rstrip": is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
        }
        for text, token in vocab.items()
        if text and types[token] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    usually_starts = kind == "llama" or fields.text("pre", "") in _LLAMA3_NAMES + _TEKKEN_NAMES
    if "bos" in ids and fields.flag("add_bos_token", usually_starts):
        definition["post_processor"] = _starting_with(tokens[ids["bos"]], ids["bos"])
    return make_vocabulary(
        {"version": "1.0", **definition},
        (token for role, token in ids.items() if role != "bos"),
        Fields(metadata, "the GGUF file").text("tokenizer.chat_template", "") or None,
        {f"{role}_token": tokens[token] for role, token in ids.items()},
    )


def _byte_level(fields: Fields, vocab: dict[str, int]) -> dict[str, Any]:
    name = fields.text("pre", "default")
    if name not in _PRE_TOKENIZERS:
        known = ", ".join(_PRE_TOKENIZERS)
        raise UnsupportedError(f"the pre-tokenizer {name!r:.40} is not among {known}")
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in _PRE_TOKENIZERS[name]
    ]
    to_bytes = {"type": "ByteLevel"} | dict.fromkeys(
        ("add_prefix_space", "trim_offsets", "use_regex"), False
    )
    whole_words = name in _LLAMA3_NAMES + _TEKKEN_NAMES
    merges = fields.texts("merges")
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": whole_words},
        "decoder": to_bytes,
    }


def _sentencepiece(fields: Fields, vocab: dict[str, int]) -> dict[str, Any]:
    """SentencePiece joins the neighbours that make the best-scoring token, as ranked merges do."""
    tokens = fields.texts("tokens")
    scores = fields.numbers("scores", len(tokens)) if "scores" in fields else np.zeros(len(tokens))
    lengths = sorted(set(map(len, vocab)) - {0})
    most = sum(len(text) * min(len(text), len(lengths)) for text in tokens)
    DESCRIPTION_BYTES.check(most, "the tokenizer's merges may take")
    merges = []
    for token in np.argsort(-scores.astype(float), kind="stable").tolist():
        text = tokens[token]
        for cut in reversed([n for n in lengths if n < len(text)]):
            if text[:cut] in vocab and text[cut:] in vocab:
                merges.append((text[:cut], text[cut:]))
    steps = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}]
    if fields.flag("add_space_prefix", True):
        steps.insert(0, {"type": "Prepend", "prepend": SPACE_MARK})
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": "<0x00>" in vocab}
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": model | {"unk_token": "<unk>" if "<unk>" in vocab else None},
    }


def _starting_with(text: str, token: int) -> dict[str, Any]:
    start = {"SpecialToken": {"id": text, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, second],
        "special_tokens": {text: {"id": text, "ids": [token], "tokens": [text]}},
    }


def from_transformers(files: Mapping[str, bytes]) -> Vocabulary:
    """`files` are the contents of the folder's small files, by name."""
    if "tokenizer.json" not in files:
        raise ModelError("the model's folder has no tokenizer.json")
    definition, settings, roles, generation, config, older_template = (
        Fields.of_json(files.get(f"{name}.json", b"{}"), f"{name}.json")
        for name in (
            *("tokenizer", "tokenizer_config", "special_tokens_map"),
            *("generation_config", "config", "chat_template"),
        )
    )
    named = {}
    for key, value in (*roles.values.items(), *settings.values.items()):
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            named[key] = text
    ends = generation.get("eos_token_id") if "eos_token_id" in generation else None
    ends = config.get("eos_token_id") if ends is None else ends

    template = settings.get("chat_template") or older_template.get("chat_template")
    if "chat_template.jinja" in files:
        template = files["chat_template.jinja"].decode("utf-8-sig")
    elif isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
    return make_vocabulary(dict(definition.values), ends, template, named)
