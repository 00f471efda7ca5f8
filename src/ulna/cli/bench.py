"""`ulna bench`."""

import time
from typing import Annotated, Any

import ulna
from ulna.cli.console import show, show_feed, show_json, show_sections, styled, table
from ulna.cli.declarations import Option
from ulna.cli.parameters import AsJson, InputOptions, LanguageOptions, LoadOptions, ModelPath
from ulna.errors import InputError
from ulna.language.locations import is_language_model
from ulna.runtime.settings import Settings
from ulna.runtime.sources import local_path
from ulna.tools.inputs.feed import arrays_of
from ulna.tools.outputs.formatting import format_count, format_seconds, pluralize
from ulna.tools.peers import find_peer
from ulna.tools.performance.latency import FLOAT32_ENGINE, benchmark
from ulna.tools.performance.tokens import DECODED_TOKENS, median_rates

_PROMPT_TOKENS = 512


def bench(
    model: ModelPath,
    inputs: InputOptions,
    loading: LoadOptions,
    language: LanguageOptions,
    seconds: Annotated[
        float, Option(min=0, max=3600, metavar="S", help="How long to time each engine.")
    ] = 1.0,
    against: Annotated[
        str | None,
        Option(metavar="ENGINE", help="Also time litert or onnxruntime."),
    ] = None,
    prompt_tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="A language model's prompt. Default: 512.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time a model, including passing its inputs and outputs."""
    if is_language_model(model):
        if against or inputs.files:
            raise InputError("a language model is timed alone, with no --against and no inputs")
        given = loading.keywords(model) | language.keywords()
        _bench_language_model(model, given, prompt_tokens, seconds, as_json)
        return
    language.require_none()
    if prompt_tokens:
        raise InputError("--prompt-tokens is for language models")
    if against:
        loading.require_whole_model(against)
    options = loading.keywords(model)
    settings = Settings.parse(options).options
    threads, precision = settings.threads, settings.precision
    peers = [find_peer(against)(local_path(model), threads)] if against else []
    start = time.perf_counter()
    loaded = ulna.load(model, **options)
    load_seconds = time.perf_counter() - start
    feed = inputs.one_feed(loaded)
    if not as_json:
        show_feed(feed)
    plain = (
        None if precision == "float32" else ulna.load(model, **options | {"precision": "float32"})
    )
    found = benchmark(loaded, arrays_of(feed), seconds, peers, plain)
    backends = list(dict.fromkeys(place.backend for place in loaded.placement))
    if as_json:
        notes = {name: fed.note for name, fed in feed.items()}
        setting = {"inputs": notes, "backends": backends, "threads": threads}
        show_json(setting | {"load_seconds": load_seconds} | vars(found))
        return
    origin = "compiled" if loaded.compilations else "from the cache"
    show(
        f"Load: {format_seconds(load_seconds)} ({origin}). "
        f"First run: {format_seconds(found.first_seconds)}. "
        f"On {', '.join(backends)} with {pluralize(threads, 'thread')}."
    )
    rows = (
        [
            name,
            styled(format_seconds(timing.median), "bold"),
            *map(format_seconds, (timing.least, timing.p90)),
            format_count(1 / timing.median),
            str(timing.calls),
        ]
        for name, timing in found.timings.items()
    )
    show_sections([table(["engine", ">median", ">least", ">90%", ">runs/s", ">runs"], rows)])
    if plain:
        gain = found.timings[FLOAT32_ENGINE].median / found.timings["Ulna"].median
        error = f"Its outputs differ by at most {found.error:.2g} of their norms."
        show_sections([f"{precision} has {gain:.2f} times the speed of float32. {error}"])
    for peer in peers:
        ratio = found.timings[peer.name].median / found.timings["Ulna"].median
        show_sections([f"Ulna has {ratio:.2f} times the speed of {peer.name}."])


def _bench_language_model(
    model: str, options: dict[str, Any], prompt_tokens: int | None, seconds: float, as_json: bool
) -> None:
    start = time.perf_counter()
    lm = ulna.LanguageModel(model, **options)
    load_seconds = time.perf_counter() - start
    length = prompt_tokens or max(min(_PROMPT_TOKENS, lm.context_length - DECODED_TOKENS), 1)
    rates = median_rates(lm, length, seconds)
    threads = Settings.parse({"threads": options.get("threads")}).options.threads
    if as_json:
        named = {f"{phase}_tokens_per_second": rate for phase, rate in rates._asdict().items()}
        show_json(
            {"threads": threads, "load_seconds": load_seconds, "prompt_tokens": length} | named
        )
        return
    origin = "compiled" if lm.model.compilations else "from the cache"
    show(f"Load: {format_seconds(load_seconds)} ({origin}). With {pluralize(threads, 'thread')}.")
    rows = [
        [phase, str(count), styled(f"{rate:,.1f}", "bold")]
        for phase, count, rate in zip(rates._fields, (length, DECODED_TOKENS), rates, strict=True)
    ]
    show_sections([table(["phase", ">tokens", ">tokens/s"], rows)])
