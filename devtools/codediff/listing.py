"""A listing: one case's generated code as text, in which only real differences show.

Values and blocks are numbered in order of appearance. A kernel is named by the digest of its text,
so its name depends neither on Python's names nor on the other kernels. Its original name is kept in
a label, which the comparison ignores.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

LABEL = ";; "
FAILURE = "failure: "
_LABELS = re.compile(f"^{LABEL}.*\n", re.M)
_FUNCTION = re.compile(r"^define [^@\n]*@([\w.]+)\(.*\n(?:.+\n)*?}$", re.M)
_GLOBAL = re.compile(r"@([\w.]+)")
_BLOCK_START = re.compile(r"^(?=[\w.]+:$)", re.M)
_LOCAL = re.compile(r"(%[\w.]+)")
_WGSL_LOCAL = re.compile(r"\b(v\d+)\b")


def without_labels(listing: str) -> str:
    return _LABELS.sub("", listing)


def digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def constants(array: Any) -> str:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return f"constants: {data.size} bytes, digest {digest(data)}"


def llvm_listing(modules: Sequence[tuple[str, str]]) -> Iterable[str]:
    """One program, from the text and the target machine of each module that LLVM was given.

    How the functions are batched into modules depends on timing, so that is left out.
    """
    functions, other_lines = {}, set()
    for text, target in modules:
        functions |= {match[1]: f"{target}\n{match[0]}" for match in _FUNCTION.finditer(text)}
        other_lines.update(filter(None, _FUNCTION.sub("", text).splitlines()))
    yield from sorted(
        line for line in other_lines if not functions.keys() & set(_GLOBAL.findall(line))
    )

    names: dict[str, str] = {}
    sections: dict[str, str] = {}

    def new_name(name: str) -> str:
        if name in functions and name not in names:
            names[name] = "self"
            text = _GLOBAL.sub(lambda match: f"@{new_name(match[1])}", functions[name])
            text = _renumbered(_BLOCK_START.sub("%", text), _LOCAL, "%")
            names[name] = f"f.{digest(text.encode())}"
            sections.setdefault(names[name], f"{LABEL}{name}\n{text}")
        return names.get(name, name)

    # Each kernel is listed where it is first called, so the order is that of a run.
    called = {
        callee for name, text in functions.items() for callee in {*_GLOBAL.findall(text)} - {name}
    }
    for name in sorted(functions.keys() - called):
        new_name(name)
    yield from (text.replace("@self(", f"@{name}(") for name, text in sections.items())


def wgsl_listing(dump: str) -> str:
    """One shader, from its dump, whose first line is a comment with its name."""
    comment, _, source = dump.partition("\n")
    return f"{LABEL}{comment.removeprefix('// ')}\n{_renumbered(source, _WGSL_LOCAL, 'v')}"


def _renumbered(text: str, name: re.Pattern[str], prefix: str) -> str:
    new_names = defaultdict(map(f"{prefix}{{}}".format, itertools.count()).__next__)
    parts = name.split(text)
    parts[1::2] = map(new_names.__getitem__, parts[1::2])
    return "".join(parts)
