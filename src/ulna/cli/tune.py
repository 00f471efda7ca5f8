"""`ulna tune`."""

import re
from typing import Annotated

import ulna
from ulna.cli.console import show, show_feed, show_json, show_sections, styled, table
from ulna.cli.declarations import Option
from ulna.cli.parameters import AsJson, InputOptions, LoadOptions, ModelPath
from ulna.cli.profile import covered
from ulna.cli.progress import track
from ulna.errors import InputError
from ulna.language.locations import is_language_model
from ulna.tools import tuning
from ulna.tools.inputs.feed import arrays_of
from ulna.tools.outputs.formatting import format_seconds, pluralize


def tune(
    model: ModelPath,
    inputs: InputOptions,
    loading: LoadOptions,
    rounds: Annotated[
        int, Option(min=1, metavar="N", help="The most trials in each of four stages.")
    ] = tuning.DEFAULT_ROUNDS,
    forget: Annotated[bool, Option("--forget", help="Undo the model's tuning.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time other schedules on this CPU, and keep the faster."""
    if is_language_model(model):
        raise InputError("a language model cannot be tuned")
    options = loading.keywords(model)
    if forget:
        was_tuned = tuning.forget_tuning(model, **options)
        if as_json:
            show_json({"was_tuned": was_tuned})
        else:
            show("The tuning is undone." if was_tuned else "It is not tuned with these options.")
        return
    feed = inputs.one_feed(ulna.load(model, **options))
    if not as_json:
        show_feed(feed)
    found = tuning.tune(model, *arrays_of(feed), rounds=rounds, progress=track, **options)
    if as_json:
        improvements = [
            each._asdict() | {"layers": [layer.index for layer in each.layers]}
            for each in found.improvements
        ]
        show_json(found._asdict() | {"improvements": improvements})
        return
    rows = [
        [
            covered(each.layers),
            re.sub("dot=<.*?>(, )?", "", "; ".join(each.choices)),
            format_seconds(each.before),
            format_seconds(each.after),
        ]
        for each in found.improvements
    ]
    if rows:
        show_sections([table(["~layers", "~choice", ">before", ">after"], rows)])
    before, trials = format_seconds(found.before), pluralize(found.trials, "trial")
    summary = f"A run takes {before}. {trials} found nothing faster, so nothing has changed."
    if found.after < found.before:
        summary = (
            f"A run took {before} and now takes {format_seconds(found.after)}, which is "
            f"{found.before / found.after:.2f} times as fast, after {trials}."
        )
    show_sections([styled(summary, "bold")])
    if found.disagreements:
        show(f"Dropped {pluralize(found.disagreements, 'trial')} whose outputs differed.")
