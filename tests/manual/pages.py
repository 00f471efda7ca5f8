"""The manual's pages, and the examples in them."""

import re
from typing import NamedTuple

from tests.support.resources import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


class Block(NamedTuple):
    language: str
    text: str
    line: int


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks_of(page):
    text = text_of(page)
    return [Block(*x.groups(), text.count("\n", 0, x.start(2))) for x in BLOCK.finditer(text)]


def commands_in(block):
    """Each command of a shell example, with the lines that it is shown to print."""
    text = block.text.replace("\\\n", "")
    if block.language == "sh":
        return [(line, []) for line in text.splitlines() if line.strip()]
    sessions = (part.splitlines() for part in re.split(r"^\$ ", text, flags=re.M)[1:])
    return [(command, printed) for command, *printed in sessions]
