"""Pickles of a `Model` or a `Graph`. People store them, so they must open in every later release.

A pickle is a call of `restore` on plain data: Python's own types and NumPy arrays. It names no
other part of Ulna, so the rest may be renamed freely.

- `names.py` gives each operator its stored name. It is the table to edit after a rename.
- `graphs.py` and `models.py` convert to and from the plain data.
- `first_release.py` migrates the pickles of Ulna 0.1.0, which name private classes.
"""

from __future__ import annotations

import copyreg
from functools import partial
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


def _first_release_function(module: str, name: str) -> Any:
    """A pickle of 0.1.0 asks for one of these two first, which is the time to prepare for it."""
    if (module, name) not in (("ulna.runtime.model", "_restore"), ("ulna.ir.graph", "_unpickle")):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    from ulna.pickling import first_release

    first_release.provide_old_names()
    return first_release.restore_model if name == "_restore" else first_release.restore_graph


copyreg.pickle(model.Model, _reduce)
copyreg.pickle(graph.Graph, _reduce)
for _module in (model, graph):
    vars(_module)["__getattr__"] = partial(_first_release_function, _module.__name__)
