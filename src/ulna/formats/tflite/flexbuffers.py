"""A custom operator's options, where they are a FlexBuffers map."""

from __future__ import annotations

import math
from typing import Any

from ulna.errors import ModelError


class NamedOptions(dict[str, Any]):
    @staticmethod
    def decode(raw: bytes) -> NamedOptions:
        from flatbuffers import flexbuffers

        try:
            found = flexbuffers.Loads(raw) if raw else {}
        except Exception as error:
            raise ModelError(f"its options are not FlexBuffers: {error}") from error
        if not isinstance(found, dict):
            raise ModelError(f"expected a map of options, got {type(found).__name__}")
        return NamedOptions(found)

    def number(self, name: str, default: float | None = None) -> float:
        found = self.get(name, default)
        if not isinstance(found, int | float) or not math.isfinite(found):
            raise ModelError(f"the option {name} must be a number, not {found!r}")
        return found

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self.number(name, default))

    def integers(self, name: str) -> list[int]:
        found = self.get(name)
        if not isinstance(found, list) or not all(isinstance(item, int) for item in found):
            raise ModelError(f"the option {name} must be a list of integers, not {found!r}")
        return found
