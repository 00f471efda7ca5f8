"""`ulna export`."""

from pathlib import Path
from typing import Annotated

from ulna.cli.console import show, show_json
from ulna.cli.declarations import Option
from ulna.cli.parameters import AsJson, ModelPath, SelectionOptions
from ulna.tools.outputs.formatting import format_bytes


def export(
    model: ModelPath,
    selection: SelectionOptions,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FOLDER", help="Where to write NAME.o and NAME.h.")
    ] = Path(),
    target: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="x86_64-linux, aarch64-linux or armv7-linux. Default: this machine's.",
        ),
    ] = None,
    isa: Annotated[
        str | None,
        Option(metavar="NAME", help="Instruction set. Default: the target's baseline."),
    ] = None,
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="Prefix of the C names. Default: the file's name."),
    ] = None,
    rounding: Annotated[str | None, Option(metavar="NAME", help="nearest or reference.")] = None,
    precision: Annotated[
        str | None, Option(metavar="NAME", help="float32, or float16 for speed.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compile a model to an object file and a C header."""
    from ulna.backends.cpu.export import TARGETS
    from ulna.tools.export import export

    options = selection.keywords(model) | {"rounding": rounding, "precision": precision}
    done = export(model, output, name, target, isa, **options)
    if as_json:
        show_json(done._asdict())
    else:
        show(f"Wrote {done.object} and {done.header} for {done.target} with {done.isa}")
        show(
            f"Weights: {format_bytes(done.weight_bytes)}. Arena: {format_bytes(done.arena_bytes)}."
        )
        if isa is None and (faster := [x for x in TARGETS[done.target][1:] if x != "generic"]):
            show(f"For faster code, name your CPUs' instruction set: --isa {'|'.join(faster)}")
