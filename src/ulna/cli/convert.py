"""`ulna convert`. It avoids importing the console module, which would add a tenth to its time."""

import json
from pathlib import Path
from typing import Annotated

import ulna
from ulna.cli.declarations import Argument, Option
from ulna.cli.parameters import AsJson, ModelPath, SelectionOptions, assignment
from ulna.errors import InputError
from ulna.formats import WRITABLE
from ulna.tools.graphs import read_selected
from ulna.tools.outputs.formatting import format_bytes, printable
from ulna.tools.outputs.overwriting import refuse_overwriting

_SUFFIXES = ", ".join(f".{name}" for name in WRITABLE)


def convert(
    model: ModelPath,
    output: Annotated[Path, Argument(help=f"Its suffix chooses the format: {_SUFFIXES}.")],
    selection: SelectionOptions,
    option: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="An option of the writer. Repeatable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a model in another format."""
    options = dict(assignment(text, "--option") for text in option or ())
    if own := options.keys() & {"graph", "path", "input_shapes"}:
        raise InputError(f"--option: expected the format's own options, but got {sorted(own)}")
    refuse_overwriting([output], [model])
    needs = ulna.write(read_selected(model, selection.keywords(model)), output, **options)
    size = output.stat().st_size
    if as_json:
        print(json.dumps({"file": str(output), "bytes": size, **needs}))
    else:
        print(f"Wrote {printable(output)} ({format_bytes(size)})")
        for name, parts in needs.items():
            print(f"{name.title()}: {', '.join(parts) or 'none'}")
