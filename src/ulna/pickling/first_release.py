"""Opens the pickles of Ulna 0.1.0, which name private classes and their attributes.

Unpickling looks each class up by its old name. `provide_old_names` makes those that are gone
resolve, and the two `restore` functions then convert the objects that pickle has built.
`first_release.json` lists that release's operators. It describes existing files: never edit it.
"""

from __future__ import annotations

import importlib
import json
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from ulna.ir.dims import symbols_of
from ulna.ir.graph import Graph
from ulna.ir.nodes import Node, Op
from ulna.ir.types import Array
from ulna.pickling import graphs, models, names
from ulna.runtime.model import Model

# For what those pickles name, other than operators: its old place, and its place now.
MOVED = {
    "ulna.ir.graph._unpickle": "ulna.pickling.first_release.restore_graph",
    "ulna.runtime.model._restore": "ulna.pickling.first_release.restore_model",
}
# Only the arguments or attributes of these are needed, so they may be gone.
_PLAIN = (
    "ulna.formats.tflite.reader.read_graph",
    *("ulna.formats.tflite.file.File", "ulna.formats.tflite.file.Tensor"),
    *(f"ulna.formats.tflite.schema.{name}" for name in ("Model", "SubGraph", "Tensor")),
    *("ulna.litert.subgraph.Resources", "ulna.litert.subgraph.Subgraph"),
    "ulna.options.Options",
    "ulna.runtime.settings.Settings",
    "ulna.runtime.sources.BytesSource",
    "ulna.runtime.sources.GraphSource",
)
_OPTIONS = (
    *("threads", "rounding", "precision", "isa", "dump_dir", "rewrite_limit", "verify_passes"),
    *("backends", "backend_options", "input_shapes", "outputs", "signature"),
)

# Two graphs of one pickle may share nodes, whose operators must be converted only once.
_converted: WeakValueDictionary[int, Op] = WeakValueDictionary()


class _Gone:
    """Stands for a class that no longer exists. Only `BytesSource` was ever given arguments."""

    def __init__(self, data: bytes, path: Path | None) -> None:
        self._data, self.path = data, path


@cache
def provide_old_names() -> dict[type, list[str]]:
    """Gives, by the class that pickle will find, each operator's stored name and old parameters."""
    for old, new in MOVED.items():
        _provide(old, resolve_name(new))
    for old in _PLAIN:
        _provide(old)
    listed = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return {_provide(old): description.split() for old, description in listed.items()}


def _provide(place: str, item: Any = None) -> Any:
    """What is at `place`. If nothing is, `item` or a stand-in is put there."""
    module, _, name = place.rpartition(".")
    try:
        home = importlib.import_module(module)
    except ModuleNotFoundError:
        home = sys.modules[module] = ModuleType(module)
    return vars(home).setdefault(name, item or type(name, (_Gone,), {}))


def restore_graph(nodes: Sequence[Node], parts: Sequence[Any]) -> Graph:
    for node in nodes:
        node.op = _convert(node.op)
        for symbol in symbols_of(dim for value in node.outputs for dim in value.shape):
            graphs.reserve(symbol)
    metadata, importer = dict(parts[7]), None
    # A TFLite graph kept its file in a partial call of the reader.
    if reader := metadata.pop("reread", None):
        importer = graphs.decode_importer({"file": reader.args[0], "path": None, **reader.keywords})
    fields = ("inputs", "outputs", "states", "definitions", "layers", "tensors", "default_shapes")
    unchanged = dict(zip(fields, parts, strict=False))
    cacheable = metadata.pop("cacheable", True)
    return Graph(**unchanged, metadata=metadata, importer=importer, cacheable=cacheable)


def _convert(item: Any) -> Any:
    if id(item) in _converted:
        return item
    if description := provide_old_names().get(type(item)):
        name, *parameters = description
        op = names.construct(name, [_convert(vars(item)[each]) for each in parameters])
    elif isinstance(item, Op):
        op = type(item)(**{each: _convert(getattr(item, each)) for each in item._parameters})
    else:
        return item
    _converted[id(op)] = op
    return op


def restore_model(source: Any, settings: Any, state: Sequence[Array]) -> Model:
    old = vars(settings) | vars(vars(settings)["options"])
    options = {name: old[name] for name in _OPTIONS}
    stored = {"options": options | {"cache_dir": old["cache_dir"] or False}, "state": {}}
    if "_graph" in vars(source):
        model = models.decode(stored | {"graph": source._graph})
    else:
        model = models.decode(stored | {"file": source._data, "path": source.path, "external": {}})
    model.set_state(dict(zip(model.state, state, strict=True)))
    return model
