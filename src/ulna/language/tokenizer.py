"""Text to token ids and back, on the `tokenizers` library."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ulna.errors import InputError, ModelError
from ulna.language.extra import import_extra

# `Escaper` puts this inside a special token's text. The tokenizer looks for special tokens first,
# and its normalizer then deletes this, so the text is tokenized as it was typed.
# Unicode reserves these code points for a program's internal use.
_SEPARATOR = "\ufdd0\ufdef\ufdd1"
# Files often name only one of the tokens at which a model's turn ends.
_END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "</s>"),
)
# Some files leave the tokens that delimit turns unmarked.
_DELIMITER = re.compile(r"<[|\uff5c].+[|\uff5c]>|<start_of_turn>|\[/?INST\]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
SPACE_MARK = "\u2581"


class Vocabulary(NamedTuple):
    """A tokenizer and its chat template, as plain data that can be cached.

    `definition` is the text of a `tokenizer.json`. `added` has the text of each token that is
    matched before the BPE runs, and `special` the ids of those that are markup and not text.
    `named` gives the template its variables, such as `bos_token`.
    """

    definition: str
    added: dict[int, str]
    special: frozenset[int]
    ends: frozenset[int]
    byte_level: bool
    template: str | None
    named: dict[str, str]


def make_vocabulary(
    definition: dict[str, Any], ends: Iterable[int], template: str | None, named: dict[str, str]
) -> Vocabulary:
    """`definition` is a parsed `tokenizer.json`, which this changes."""
    entries = definition.get("added_tokens") or []
    added = {entry["id"]: entry["content"] for entry in entries}
    end_names = (*_END_TOKENS, named.get("eos_token"))
    ends = {*ends, *(token for token, text in added.items() if text in end_names)}
    special = set()
    for entry in entries:
        if entry["special"] or entry["id"] in ends or _DELIMITER.fullmatch(entry["content"]):
            special.add(entry["id"])
            entry["normalized"] = False
    steps = [{"type": "Replace", "pattern": {"String": _SEPARATOR}, "content": ""}]
    steps += filter(None, [definition.get("normalizer")])
    definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
    definition["truncation"] = definition["padding"] = None
    byte_level = "ByteLevel" in json.dumps(definition.get("decoder"))
    text = json.dumps(definition, separators=(",", ":"))
    return Vocabulary(text, added, frozenset(special), frozenset(ends), byte_level, template, named)


@functools.cache
def _bytes_by_character() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)).difference(printable))
    return {chr(x): x for x in printable} | {chr(0x100 + n): x for n, x in enumerate(others)}


@contextmanager
def _library_errors() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A panic in the library's Rust code is not an `Exception`.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ModelError(f"the model's tokenizer is damaged: {error}") from None


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        tokenizers = import_extra("tokenizers")
        with _library_errors():
            parsed = tokenizers.Tokenizer.from_str(vocabulary.definition)
            # tokenizers 1.0 added `compile`, but transformers still needs an earlier version.
            self._library = parsed.compile() if hasattr(parsed, "compile") else parsed
        self._added, self._special = vocabulary.added, vocabulary.special
        self._byte_level = vocabulary.byte_level

    def encode(self, text: str, add_start: bool = True) -> list[int]:
        """With `add_start`, the ids begin with the BOS token, if the model has one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: {error}") from None
        with _library_errors():
            ids: list[int] = self._library.encode(text, add_special_tokens=add_start).ids
        # The text may begin with the BOS token already.
        is_doubled = add_start and len(ids) > 1 and [ids[0]] == [ids[1]] == self.encode("")[:1]
        return ids[1:] if is_doubled else ids

    def piece(self, token: int) -> bytes:
        """A token's UTF-8, which may be part of a character. A special token has none."""
        if token in self._added:
            text = "" if token in self._special else self._added[token]
            return (text if self._byte_level else text.replace(SPACE_MARK, " ")).encode()
        # A model may have more logits than its tokenizer has tokens.
        text = self._library.id_to_token(token) or ""
        if self._byte_level:
            table = _bytes_by_character()
            return bytes(table[x] for x in text) if set(text) <= table.keys() else text.encode()
        if byte := _BYTE_TOKEN.fullmatch(text):
            return bytes.fromhex(byte[1])
        return text.replace(SPACE_MARK, " ").encode()

    @functools.cached_property
    def adds_space(self) -> bool:
        """Whether a text's first token gets a space before it, as in SentencePiece."""
        return b"".join(map(self.piece, self.encode("a", add_start=False))).startswith(b" ")


class Escaper:
    """Marks text so that the tokenizer finds no special token in it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = {vocabulary.added[token] for token in vocabulary.special} - {""}
        self._lengths = sorted(set(map(len, self._tokens)))
        self._prefixes = {text[:n] for text in self._tokens for n in range(1, min(len(text), 64))}
        starts = {re.escape(text[0]) for text in self._tokens}
        self._start = re.compile("|".join(starts) or "(?!)")

    def __call__(self, text: str) -> str:
        # A template may strip the text, and then append what completes a special token.
        end = len(text.rstrip())

        def separated(match: re.Match[str]) -> str:
            at = match.start()
            is_token = any(text[at : at + length] in self._tokens for length in self._lengths)
            is_prefix = end - at < 64 and text[at:end] in self._prefixes
            return match[0] + _SEPARATOR * (is_token or is_prefix)

        return self._start.sub(separated, text)
