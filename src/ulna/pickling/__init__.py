"""Pickles of a `Model` or a `Graph`. People store them, so they must open in every later release.

A pickle is a call of `restore` on plain data: Python's own types and NumPy arrays. It names no
other part of Ulna, so the rest may be renamed freely.

- `names.py` gives each operator its stored name. It is the table to edit after a rename.
- `graphs.py` and `models.py` convert to and from the plain data.
- `first_release.py` migrates the pickles of Ulna 0.1.0, which name private classes.
"""

from __future__ import annotations

import copyreg
from types import ModuleType
from typing import Any

from ulna.errors import UnsupportedError
from ulna.ir import graph
from ulna.runtime import model

VERSION = 1


def restore(kind: str, version: int, stored: dict[str, Any]) -> model.Model | graph.Graph:
    """Every pickle calls this function, so its name, module and parameters must never change."""
    from ulna.pickling import graphs, models

    if version > VERSION:
        raise UnsupportedError(
            f"the pickle has format {version}, and this Ulna reads up to {VERSION}; upgrade it"
        )
    return models.decode(stored) if kind == "model" else graphs.decode(stored)


def _reduce(item: model.Model | graph.Graph) -> tuple[Any, ...]:
    from ulna.pickling import graphs, models

    if isinstance(item, model.Model):
        return restore, ("model", VERSION, models.encode(item))
    return restore, ("graph", VERSION, graphs.encode(item))


def expect_first_release(module: ModuleType, name: str) -> None:
    """A pickle of 0.1.0 asks `module` for `name` before any other old name. Prepare for it then."""

    def look_up(wanted: str) -> Any:
        if wanted != name:
            raise AttributeError(f"module {module.__name__!r} has no attribute {wanted!r}")
        from ulna.pickling.first_release import provide_old_names

        provide_old_names()
        return vars(module)[name]

    vars(module)["__getattr__"] = look_up


copyreg.pickle(model.Model, _reduce)
copyreg.pickle(graph.Graph, _reduce)
expect_first_release(model, "_restore")
expect_first_release(graph, "_unpickle")
