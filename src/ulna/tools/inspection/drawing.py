"""Drawing a graph with Graphviz: boxes coloured by backend, and tensor types on the edges."""

from __future__ import annotations

import dataclasses
import html
import itertools
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ulna.errors import InputError
from ulna.files import replacing
from ulna.ir.graph import Graph
from ulna.ir.nodes import Layer, Node, Op, Value
from ulna.ops.movement import Reshape, Transpose
from ulna.ops.multiply_adds import varying_nodes
from ulna.runtime.model import Model
from ulna.tools.outputs.formatting import elide_middle, format_type, pluralize, printable

COLOURS = {"cpu": "#cfe6f7", "reference": "#fde3b8", "host": "#e6e6e6"}
MORE_COLOURS = ("#d3efcf", "#e8d7f3", "#f9d0d0", "#f7f3b5", "#c9f0ea")
GRAPHVIZ_SUFFIXES = (".svg", ".png", ".pdf")
LINE_LENGTH, MAX_LINES = 44, 12
_STYLE = """\
  graph [fontname="Helvetica", nodesep=0.35, ranksep=0.3, labelloc=t];
  node [fontname="Helvetica", fontsize=9, shape=box, style="rounded,filled", color="#57606a"];
  edge [fontname="Helvetica", fontsize=9, color="#57606a", fontcolor="#57606a", arrowsize=0.7];"""


class Box(NamedTuple):
    title: str
    name: str
    backend: str
    nodes: Sequence[Node]


def draw_layers(graph: Graph, model: Model) -> str:
    """Dot source with a box for each layer of the file, except those that compute constants."""
    backends = {
        layer: place.backend for layer, place in zip(model.layers, model.placement, strict=True)
    }
    members: dict[Layer, list[Node]] = {}
    boxes = []
    for node in varying_nodes(graph):
        if node.origin:
            members.setdefault(node.origin[-1], []).append(node)
        else:
            boxes.append(Box(node.op.name, "", "host", [node]))
    boxes += [Box(x.operator, x.name, backends[x], nodes) for x, nodes in members.items()]
    return _draw(graph, boxes)


def draw_optimized(model: Model) -> str:
    """Dot source with a box for each node that a backend got, labelled with its layers."""
    graph, backends = model.optimized_graph()
    boxes = []
    for node in graph.nodes:
        names = [layer.name for layer in node.origin[-1:]]
        names += [f"and {len(node.origin) - 1} more"] if len(node.origin) > 1 else []
        boxes.append(Box(node.op.name, " ".join(names), backends[node], [node]))
    return _draw(graph, boxes)


def save_drawing(source: str, path: Path) -> None:
    """Render with `dot` if the suffix is in `GRAPHVIZ_SUFFIXES`; otherwise write the source."""
    data = source.encode()
    if (suffix := path.suffix.lower()) in GRAPHVIZ_SUFFIXES:
        if (program := shutil.which("dot")) is None:
            raise InputError(f"a {suffix} file needs Graphviz's dot; install it, or write a .dot")
        done = subprocess.run([program, f"-T{suffix[1:]}"], input=data, capture_output=True)
        if done.returncode:
            raise InputError(f"dot cannot draw {path}: {done.stderr.decode(errors='replace')}")
        data = done.stdout
    with replacing(path) as file:
        file.write(data)


def _draw(graph: Graph, boxes: Sequence[Box]) -> str:
    used = dict.fromkeys(box.backend for box in boxes)
    spare = itertools.cycle(MORE_COLOURS)
    colours = {backend: COLOURS.get(backend) or next(spare) for backend in used}
    inputs = {**{f"{s.name} (state)": s.current for s in graph.states}, **graph.inputs}
    outputs = {**{f"{s.name} (next state)": s.next for s in graph.states}, **graph.outputs}
    producers = {value: f"in{n}" for n, value in enumerate(inputs.values())}
    producers |= {v: f"n{n}" for n, box in enumerate(boxes) for x in box.nodes for v in x.outputs}

    def edges(values: Sequence[Value], target: str) -> Iterator[str]:
        for value in dict.fromkeys(values):
            if producers.get(value, target) != target:
                label = _text(f" {format_type(value.dtype, value.shape)}")
                yield f"  {producers[value]} -> {target} [label=<{label}>];"

    lines = ["digraph model {", _STYLE, *_legend(colours)]
    lines += [_interface_node(f"in{n}", *item) for n, item in enumerate(inputs.items())]
    for n, box in enumerate(boxes):
        details = list(dict.fromkeys(_details(box.nodes, producers)))
        label = _label(box.title, box.name, details)
        lines.append(f'  n{n} [label=<{label}>, fillcolor="{colours[box.backend]}"];')
        lines += edges([value for node in box.nodes for value in node.inputs], f"n{n}")
    for n, (name, value) in enumerate(outputs.items()):
        lines += [_interface_node(f"out{n}", name, value), *edges([value], f"out{n}")]
    return "\n".join([*lines, "}\n"])


def _legend(colours: Mapping[str, str]) -> list[str]:
    cells = "".join(f'<td bgcolor="{c}">{_text(name)}</td>' for name, c in colours.items())
    table = f'<table border="0" cellpadding="4"><tr><td>backend:</td>{cells}</tr></table>'
    return [f"  fontsize=10; label=<{table}>;"] if colours else []


def _interface_node(identifier: str, name: str, value: Value) -> str:
    label = _label(name, "", [str(value.quantization)] if value.quantization else [])
    return f'  {identifier} [label=<{label}>, fillcolor="white", penwidth=1.5];'


def _details(nodes: Sequence[Node], producers: Mapping[Value, str]) -> Iterator[str]:
    """A box's parameters and constants, without the reshapes and transposes that importers add."""
    chief = [node for node in nodes if not isinstance(node.op, Reshape | Transpose)] or nodes
    for node in chief:
        owner = "" if node is chief[0] else f"{node.op.name} "
        yield from (owner + parameter for parameter in _parameters(node.op))
        for value in (value for value in node.inputs if value not in producers):
            if value.data is not None and value.data.size == 1:
                yield f"constant: {_value(value.data.item())}"
            else:
                yield f"constant: {format_type(value.dtype, value.shape)}"


def _parameters(op: Op) -> Iterator[str]:
    for field in dataclasses.fields(op):  # type: ignore[arg-type]
        item = getattr(op, field.name)
        if item is not None and str(item) not in (str(field.default), op.name.lower()):
            yield f"{field.name}: {_value(item)}"


def _value(item: object) -> str:
    if isinstance(item, tuple):
        return f"[{', '.join(map(_value, item))}]"
    if isinstance(item, Graph):
        return pluralize(len(item.nodes), "node")
    if isinstance(item, float):
        return f"{item:.6g}"
    return getattr(item, "__name__", None) or str(item)


def _label(title: str, name: str, details: Sequence[str]) -> str:
    if len(details) > MAX_LINES:
        details = [*details[: MAX_LINES - 1], "…"]
    rows = [f'<font point-size="11"><b>{_text(title)}</b></font>']
    rows += [f'<font color="#57606a">{_text(name)}</font>'] if name else []
    cells = [f"<td>{row}</td>" for row in rows]
    cells += [f'<td align="left">{_text(line)}</td>' for line in details]
    body = "".join(f"<tr>{cell}</tr>" for cell in cells)
    return f'<table border="0" cellspacing="0" cellpadding="1">{body}</table>'


def _text(text: str) -> str:
    # Even in an HTML label, dot expands `\N` and the like, and an empty element is an error.
    return html.escape(elide_middle(printable(text), LINE_LENGTH)).replace("\\", "\\\\") or " "
