"""Reading typed values from a model's untrusted configuration."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ulna.errors import ModelError
from ulna.ir.types import Array


class Fields:
    """A value that is absent or null takes the `default`, and without one is an error."""

    def __init__(self, values: Any, origin: str, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise ModelError(f"{origin} must hold a JSON object, not {values!r:.60}")
        self.values, self.origin, self._prefix = values, origin, prefix

    @staticmethod
    def of_json(content: bytes, origin: str) -> Fields:
        try:
            return Fields(json.loads(content), origin)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{origin} is not valid JSON: {error}") from None

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str) -> Any:
        return self.values.get(self._prefix + key)

    def _checked(self, key: str, default: Any, expected: str, fits: Callable[[Any], bool]) -> Any:
        value = self.get(key)
        if value is None and default is not None:
            return default
        if value is None:
            raise ModelError(f"{self.origin} has no {self._prefix}{key}")
        if not fits(value):
            raise ModelError(
                f"{self._prefix}{key} in {self.origin} must be {expected}, not {value!r:.60}"
            )
        return value

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        def fits(value: Any) -> bool:
            return type(value) is int and least <= value < 2**31

        return int(self._checked(key, default, f"a whole number from {least} up", fits))

    def real(self, key: str, default: float | None = None) -> float:
        def fits(value: Any) -> bool:
            return type(value) in (int, float) and 0 < value < math.inf

        return float(self._checked(key, default, "a positive number", fits))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._checked(key, default, "true or false", lambda x: isinstance(x, int)))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._checked(key, default, "text", lambda x: isinstance(x, str)))

    def texts(self, key: str) -> list[str]:
        def fits(value: Any) -> bool:
            return isinstance(value, list) and set(map(type, value)) <= {str}

        return list(self._checked(key, None, "a list of strings", fits))

    def numbers(self, key: str, count: int) -> Array:
        def fits(value: Any) -> bool:
            is_list = isinstance(value, list) and set(map(type, value)) <= {int, float}
            return (is_list or isinstance(value, np.ndarray)) and len(value) == count

        return np.asarray(self._checked(key, None, f"a list of {count} numbers", fits))

    def section(self, key: str) -> Fields:
        return Fields(self.get(key) or {}, f"{key} in {self.origin}")
