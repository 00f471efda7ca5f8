"""Package metadata that makes `importlib.metadata` report a replaced engine as installed."""

from __future__ import annotations

import os
from importlib.metadata import Distribution
from pathlib import Path


class FrontDistribution(Distribution):
    def __init__(self, name: str, version: str) -> None:
        self._text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
