"""A `Model` as plain data: its file or graph, the options that it was given, and its state.

The code is not stored. It is compiled, or found in the cache, where the pickle is opened.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ulna import api
from ulna.runtime.model import Model
from ulna.runtime.sources import FileSource


def encode(model: Model) -> dict[str, Any]:
    source, settings = model._engine.source, model._engine.context.settings
    options = {
        name: str(Path(value).absolute()) if name.endswith("_dir") and value else value
        for name, value in settings.keywords.items()
        if name != "allocator"
    }
    stored: dict[str, Any] = {"options": options, "state": model.state}
    if not isinstance(source, FileSource):
        return stored | {"graph": source.read()}
    path = source.path and os.fspath(source.path)
    return stored | {"file": source.content(), "path": path, "external": source.external_contents()}


def decode(stored: Mapping[str, Any]) -> Model:
    if "graph" in stored:
        model = api.compile(stored["graph"], **stored["options"])
    else:
        path = stored["path"] and Path(stored["path"])
        source = FileSource.of_bytes(stored["file"], path, stored["external"])
        model = api.load(source, **stored["options"])
    model.set_state(stored["state"])
    return model
