"""Time what `ulna tune` gains: with this CPU's table, or with `--wrong-table` a misleading one.

The wrong table says that loads are nearly free, that memory is very slow, and that additions take
long and share the multipliers' pipes. So it picks poor tiles, and neither of Winograd's algorithms.
"""

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ulna
from benchmarks import common
from benchmarks.catalog import Entry
from ulna.backends.cpu.calibration import measured_path
from ulna.tools.performance.latency import prepare_for
from ulna.tools.performance.timing import time_interleaved
from ulna.tools.tuning import DEFAULT_ROUNDS

WRONG_TABLE = {
    "dots": {"float32": [0.5, 1]},
    "add_cycles": 2,
    "loads_per_cycle": 64,
    "has_separate_adders": False,
    "level2_bytes_per_cycle": 1,
    "memory_bytes_per_cycle": 0.5,
}


def measure(entry: Entry, options: dict[str, Any], is_wrong: bool, rounds: int) -> dict[str, float]:
    """The seconds of a run as shipped, before tuning and after it, and the seconds of tuning."""
    with tempfile.TemporaryDirectory() as folder:
        models = {"shipped": ulna.load(entry.path, cache_dir=False, **options)}
        if is_wrong:
            measured_path(Path(folder)).write_text(json.dumps(WRONG_TABLE))
        load = partial(ulna.load, entry.path, cache_dir=folder, **options)
        models["before"], start = load(), time.perf_counter()
        ulna.tune(entry.path, *entry.arrays, rounds=rounds, cache_dir=folder, **options)
        tuning, models["after"] = time.perf_counter() - start, load()
        for model in models.values():
            prepare_for(model, entry.arrays)
        if not entry.check([*models["after"].clone().run(*entry.arrays).values()]).holds:
            raise SystemExit(f"{entry.path.name} is wrong after tuning")
        calls = {name: partial(model.run, *entry.arrays) for name, model in models.items()}
        timings = time_interleaved(calls, 0.5)
    return {name: timing.median for name, timing in timings.items()} | {"tuning": tuning}


def main(argv: Sequence[str] | None = None) -> int:
    parser = common.parser_for(__doc__)
    parser.add_argument("--wrong-table", action="store_true")
    parser.add_argument("--rounds", type=int, default=DEFAULT_ROUNDS)
    arguments = parser.parse_args(argv)
    options = common.ulna_options(arguments) | {"threads": arguments.threads}
    common.print_row(["", "shipped ms", "before ms", "after ms", "of shipped", "tuning s"])
    results = {}
    for entry in common.select_entries(arguments):
        found = measure(entry, options, arguments.wrong_table, arguments.rounds)
        results[entry.path.name] = found
        times = (f"{found[name] * 1e3:.3f}" for name in ("shipped", "before", "after"))
        speed = f"{found['shipped'] / found['after']:.2f}"
        common.print_row([entry.path.name, *times, speed, f"{found['tuning']:.0f}"])
    common.save(arguments, {"seconds": results})
    return 0


if __name__ == "__main__":
    sys.exit(main())
