"""Time shape-generic code beside specialized code and the peers, on ONNX models with open axes.

Each model is given as KIND:SIZE:FILE. An `image` has a size such as 320x416, and an `encoder`,
`piper` or `kokoro` has a number of tokens. The files `unet` and `detector` are built on the spot.
"""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import ulna
from benchmarks import common, networks
from benchmarks.engines import OpenVINO, as_list, peers_for
from benchmarks.serving import KINDS
from ulna.ir.types import Array
from ulna.tools.comparison.agreement import worst_agreement
from ulna.tools.outputs.formatting import format_seconds
from ulna.tools.performance.timing import time_interleaved

GENERIC, SPECIALIZED = "generic", "specialized"
_BUILT = {"unet": networks.unet, "detector": networks.detector}
_TOLERANCE = 0.001


def inputs_for(kind: str, size: str, model: ulna.Model) -> list[Array]:
    if kind == "image":
        shape = (1, 3, *map(int, size.split("x")))
        return [np.random.default_rng(0).random(shape, np.float32)]
    return KINDS[kind][0](model, int(size))


def engines_for(
    kind: str, size: str, path: Path, peers: Sequence[str], threads: int, **options: Any
) -> dict[str, Callable[[], Any]]:
    """A function that runs the model once, for Ulna's two kinds of code and for each peer."""
    generic, specialized = (
        ulna.load(path, threads=threads, specialize=False, **options) for _ in range(2)
    )
    arrays = inputs_for(kind, size, generic)
    specialized.prepare({x.name: array for x, array in zip(generic.inputs, arrays, strict=True)})
    engines = {
        GENERIC: partial(generic.run, *arrays),
        SPECIALIZED: partial(specialized.run, *arrays),
    }
    for peer in peers_for(path, peers):
        try:
            if peer is OpenVINO:
                # Like generic code, it must be ready for any size.
                engines[peer.name] = partial(OpenVINO(path, threads).compile().infer, arrays)
            else:
                engines[peer.name] = partial(peer(path, threads).bind(arrays))
        except Exception as error:
            print(f"{peer.name} cannot run {path.name}: {common.first_line(error)}")
    return engines


def main(argv: Sequence[str] | None = None) -> list[dict[str, Any]]:
    parser = common.parser_for(__doc__, reads_catalog=False)
    parser.add_argument("models", nargs="+", metavar="KIND:SIZE:FILE")
    parser.add_argument("--seconds", type=float, default=2, help="for each engine on each model")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, rows = parser.parse_args(argv), []
    common.limit_peers(arguments)
    options = common.ulna_options(arguments)
    common.print_row(["", GENERIC, SPECIALIZED, "fastest peer", "gen / spec", "peer / gen"])
    for given in arguments.models:
        kind, size, file = given.split(":", 2)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{file}.onnx") if file in _BUILT else Path(file)
            if file in _BUILT:
                onnx.save(_BUILT[file](None), path)
            engines = engines_for(kind, size, path, arguments.peer, arguments.threads, **options)
        found = worst_agreement(
            *(as_list(engines[n]()) for n in (GENERIC, SPECIALIZED)), _TOLERANCE
        )
        timings = time_interleaved(engines, arguments.seconds, arguments.rounds)
        seconds = {name: timing.median for name, timing in timings.items()}
        generic, specialized, *peers = seconds.values()
        peer = min(peers, default=float("nan"))
        ratios = {"over specialized": generic / specialized, "speedup": peer / generic}
        rows.append({"model": given, "seconds": seconds, "agrees": found.holds, **ratios})
        times = map(format_seconds, (generic, specialized, peer))
        remark = [] if found.holds else [f"generic and specialized results differ: {found}"]
        name = f"{path.stem} at {size}"
        common.print_row([name, *times, *(f"{n:.2f}" for n in ratios.values()), *remark])
    means = (statistics.geometric_mean(row[name] for row in rows) for name in ratios)
    common.print_row(["geometric mean", "", "", "", *(f"{mean:.2f}" for mean in means)])
    common.save(arguments, {"models": rows})
    return rows


if __name__ == "__main__":
    main()
