"""The libraries of the extra `llm`, which are imported when they are first needed."""

import importlib
from typing import Any

from ulna.errors import InputError


def import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise missing_extra(name) from None


def missing_extra(name: str) -> InputError:
    return InputError(f"language models need {name}, from the extra `llm`: pip install 'ulna[llm]'")
