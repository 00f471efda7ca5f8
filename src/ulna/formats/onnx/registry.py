"""Which function translates each ONNX operator."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

if TYPE_CHECKING:
    from ulna.formats.onnx.node import OnnxNode

MICROSOFT = "com.microsoft"
CLASSICAL = "ai.onnx.ml"

# Gives the node's output, or a tuple or list of them. One that the file does not use may be None.
Translation: TypeAlias = "Callable[[OnnxNode], Any]"
TranslationT = TypeVar("TranslationT", bound=Translation)

_translations: dict[tuple[str, str], Translation] = {}


def operator(*names: str, domain: str = "") -> Callable[[TranslationT], TranslationT]:
    """Register a translation for `names`, in every opset: it reads `node.opset` where they vary."""

    def register(translation: TranslationT) -> TranslationT:
        for name in names:
            assert (domain, name) not in _translations, f"{name} is translated twice"
            _translations[domain, name] = translation
        return translation

    return register


@cache
def translations() -> Mapping[tuple[str, str], Translation]:
    """Every translation in the `operators` package, by domain and name."""
    package = importlib.import_module(f"{__package__}.operators")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return _translations
