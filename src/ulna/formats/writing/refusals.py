"""The one error that lists everything that a format cannot express."""

from __future__ import annotations

from ulna.errors import UnsupportedError
from ulna.ir.nodes import Node


class Refusals:
    """Each refused layer, tensor or state, with the first reason that was found for it."""

    def __init__(self, format_name: str) -> None:
        self.format_name = format_name
        self._named: dict[str, str] = {}
        self._unnamed: dict[str, str] = {}

    def add(self, what: str, why: object) -> None:
        self._named.setdefault(what, str(why))

    def add_node(self, node: Node, why: object) -> None:
        for layer in node.origin:
            self.add(f"{layer.name!r} ({layer.operator})", why)
        if not node.origin:
            self._unnamed.setdefault(f"a tensor of {node.outputs[0].type}", str(why))

    def check(self, advice: str = "") -> None:
        # A node that belongs to no layer, such as a random generator's state, exists only for one
        # that does. So it is reported only if nothing else is.
        if reasons := self._named or self._unnamed:
            listed = "".join(f"\n  {what}: {why}" for what, why in reasons.items())
            ending = f"\n{advice}" if advice else ""
            raise UnsupportedError(
                f"{self.format_name} cannot express these layers:{listed}{ending}"
            )
