"""What the benchmarks share: command-line arguments, geometric means and JSON output."""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import statistics
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.catalog import Entry, read_catalog
from benchmarks.engines import ENGINES

# No model counts for more than this in a mean, so that one outlier cannot carry a group.
RATIO_CAP = 5.0
ONEDNN_LIMITS = {
    "avx2": "AVX2",
    "avx2-vnni": "AVX2_VNNI",
    "avx512": "AVX512_CORE",
    "avx512-vnni": "AVX512_CORE_VNNI",
}


def parser_for(description: str | None, reads_catalog: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if reads_catalog:
        parser.add_argument("folders", nargs="+", type=Path, metavar="CATALOG_FOLDER")
    parser.add_argument(
        "--only", action="append", default=[], metavar="GLOB", help="files or groups; repeatable"
    )
    parser.add_argument(
        "--peer", action="append", default=[], choices=list(ENGINES)[1:], help="default: all"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--isa", help="Ulna's instruction set; OpenVINO is held to it too")
    parser.add_argument("--precision", default="float32", help="Ulna's precision")
    parser.add_argument("--backend", default="cpu", help="Ulna's backend")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def limit_peers(arguments: argparse.Namespace) -> None:
    if arguments.isa in ONEDNN_LIMITS:
        os.environ["ONEDNN_MAX_CPU_ISA"] = ONEDNN_LIMITS[arguments.isa]


def select_entries(arguments: argparse.Namespace) -> list[Entry]:
    """Limit the peers to the chosen instruction set, and return the chosen catalog entries."""
    limit_peers(arguments)
    entries = read_catalog(arguments.folders, arguments.only)
    if not entries:
        raise SystemExit("no catalog.json in these folders lists such a model")
    return entries


def ulna_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "backends": [arguments.backend],
        "isa": arguments.isa,
        "precision": arguments.precision,
    }


def capped_mean(ratios: Iterable[float]) -> float:
    return statistics.geometric_mean(min(ratio, RATIO_CAP) for ratio in ratios)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:160]


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()


def save(arguments: argparse.Namespace, results: Mapping[str, Any]) -> None:
    """Write `results` to the `--json` file, with the processor, options and engine versions."""
    if arguments.json is None:
        return
    packages = {name: engine.package for name, engine in ENGINES.items()}
    installed = {found.name.replace("_", "-"): found.version for found in metadata.distributions()}
    setting = {
        "processor": processor_name(),
        "threads": arguments.threads,
        "options": ulna_options(arguments),
        "versions": {name: installed.get(package) for name, package in packages.items()},
    }
    arguments.json.write_text(json.dumps(setting | dict(results), indent=1) + "\n")


def print_row(cells: Iterable[str]) -> None:
    name, *figures = cells
    print(f"{name:<44}", *(f"{figure:>12}" for figure in figures), flush=True)
