"""The table of translations: for each ONNX operator, the function that builds it in Ulna's IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from ulna.formats.onnx.node import Item, OnnxNode

MICROSOFT = "com.microsoft"
CLASSICAL = "ai.onnx.ml"

# Returns the node's output, or a tuple or list of outputs. An unused output may be None.
Translation: TypeAlias = Callable[[OnnxNode], Any]
TranslationT = TypeVar("TranslationT", bound=Translation)

# By domain and operator name. It is complete once `operators.translations()` has been called.
REGISTERED: dict[tuple[str, str], Translation] = {}


def operator(*names: str, domain: str = "") -> Callable[[TranslationT], TranslationT]:
    """Register a translation for all opsets. It reads `node.opset` where their meanings differ."""

    def register(translation: TranslationT) -> TranslationT:
        for name in names:
            assert (domain, name) not in REGISTERED, f"{name} is translated twice"
            REGISTERED[domain, name] = translation
        return translation

    return register


def translate_as(
    node: OnnxNode, name: str, items: Sequence[Item], opset: int, domain: str = ""
) -> Any:
    """Translate `node` as the operator `name`, with the same attributes and the inputs `items`."""
    other = node.with_items(items)
    other.operator, other.domain, other.opset = name, domain, opset
    return REGISTERED[domain, name](other)
