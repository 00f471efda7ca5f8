"""`read`, `compile` and `load`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ulna import formats
from ulna.backends.reference import ReferenceBackend
from ulna.ir.graph import Graph
from ulna.options import Options
from ulna.runtime.model import Model


def read(source: str | Path | bytes) -> Graph:
    if isinstance(source, bytes):
        return formats.read(source)
    return formats.read(Path(source).read_bytes(), Path(source))


def compile(graph: Graph, backends: Sequence[str] = ("reference",), **options: Any) -> Model:
    return Model(graph, ReferenceBackend(Options(**options)))


def load(source: str | Path | bytes, **options: Any) -> Model:
    return compile(read(source), **options)
