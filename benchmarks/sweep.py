"""Look for speed cliffs: one-operator ONNX models at awkward lengths, limits and depths.

Each is timed on Ulna with static axes, on Ulna's shape-generic code, and on the peers.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import ulna
from benchmarks import common
from benchmarks.catalog import Entry
from benchmarks.engines import as_list, peers_for
from benchmarks.operators import ALLOWED_GAP, Case, indices, weights
from ulna.tools.outputs.formatting import format_seconds
from ulna.tools.performance.timing import time_interleaved

KINDS = ("static", "dynamic")
# Long rows, short rows and prime sizes.
MATRICES = ((1, 300_007), (100_003, 3), (10_007, 17), (3, 50_021), (509, 521))
# Few channels, a prime number of them, and a tiny image with many.
IMAGES = ((1, 3, 251, 257), (2, 19, 61, 67), (1, 509, 7, 5))


def label(*parts: object) -> str:
    return " ".join("x".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in parts)


def selections() -> Iterator[Case]:
    counts = {(1, 672_000): (1, 300, 20_000), (8, 50_257): (50,), (1, 30_011): (30_011,)}
    for shape, ks in (counts | {(20_000, 8): (2, 8), (1000, 127): (1, 20, 100)}).items():
        for k in ks:
            yield Case("TopK", [shape, np.array([k])], {}, label(shape, k), 2)
    yield Case("TopK", [(5003, 61), np.array([9])], {"axis": 0}, "columns", 2)
    for classes, limit, score in (
        (80, 2**63 - 1, 1.1),
        (80, 100, 0.9),
        (1, 2**63 - 1, 0),
        (3, 5, 0),
    ):
        settings = np.array([limit]), np.float32([0.45]), np.float32([score])
        operands = [(1, 8400, 4), (1, classes, 8400), *settings]
        yield Case("NonMaxSuppression", operands, {}, label(classes, min(limit, 8400), score))
    for length in (101, 5003):
        yield Case("Unique", [(length,)], {}, label(length), 4)
        yield Case("NonZero", [(length,)], {}, label(length))
        yield Case("Compress", [(length,), indices(2, length) > 0], {}, label(length))


def along_axes() -> Iterator[Case]:
    for shape in MATRICES:
        for axis in (n for n in (0, 1) if shape[n] > 1):
            name, axes, size = label(shape, "axis", axis), np.array([axis]), shape[axis]
            for operator in ("ReduceSum", "ReduceMax", "ReduceLogSumExp"):
                yield Case(operator, [shape, axes], {}, name)
            for operator in ("ArgMax", "Softmax", "LpNormalization"):
                yield Case(operator, [shape], {"axis": axis}, name)
            yield Case("CumSum", [shape, np.array(axis)], {}, name)
            yield Case("Concat", [shape, shape], {"axis": axis}, name)
            yield Case("Gather", [shape, indices(size, size)], {"axis": axis}, name)
            for operator, more in (("GatherElements", []), ("ScatterElements", [shape])):
                yield Case(operator, [shape, indices(size, *shape), *more], {"axis": axis}, name)
            for step in (-1, 3):
                ends = [np.array([n]) for n in ((0, size) if step > 0 else (-1, -size - 1))]
                yield Case("Slice", [shape, *ends, axes, np.array([step])], {}, f"{name} by {step}")
        name = label(shape)
        yield Case("Transpose", [shape], {}, name)
        yield Case("Add", [shape, shape[1:]], {}, f"{name} row")
        yield Case("Div", [shape, (shape[0], 1)], {}, f"{name} column")
        yield Case("Tile", [shape, np.array([2, 3])], {}, name)
        yield Case("LayerNormalization", [shape, weights(shape[1])], {}, name)
        for mode in ("constant", "edge", "wrap"):
            yield Case("Pad", [shape, np.array([0, 1, 0, 2])], {"mode": mode}, f"{name} {mode}")


def products() -> Iterator[Case]:
    sizes = [(1, 4099, 1021), (3, 1021, 1031), (10_007, 3, 3), (5003, 257, 1), (5003, 67, 5)]
    for rows, depth, columns in (*sizes, (7, 100_003, 7), (509, 1, 521), (257, 263, 269)):
        name = label((rows, depth, columns))
        yield Case("MatMul", [(rows, depth), weights(depth, columns)], {}, name)
        yield Case("MatMul", [(rows, depth), (depth, columns)], {}, f"{name} inputs")
        yield Case("Gemm", [(rows, depth), (columns, depth)], {"transB": 1}, name)
    for batch, side in ((20_011, 3), (499, 17)):
        yield Case("MatMul", [(batch, side, side)] * 2, {}, label(batch, "of", side))
    for steps, batch, hidden in ((2003, 1, 5), (7, 257, 67), (53, 1, 521)):
        for operator, gates in (("LSTM", 4), ("GRU", 3), ("RNN", 1)):
            operands = [(steps, batch, hidden), *[weights(1, gates * hidden, hidden) / 4] * 2]
            yield Case(operator, operands, {"hidden_size": hidden}, label(steps, batch, hidden))
    # ONNX Runtime is too inaccurate to check against on longer signals, bar powers of two.
    for rows, length in ((1, 3000), (1, 2003), (101, 400), (2003, 7), (1, 65_536)):
        yield Case("DFT", [(rows, length, 1)], {}, label((rows, length)))


def windows() -> Iterator[Case]:
    for image in IMAGES:
        channels = image[1]
        for size, stride, dilation in ((1, 2, 1), (5, 1, 1), (3, 1, 6), (13, 4, 1)):
            name = label(image, "window", size, "stride", stride, "dilation", dilation)
            window = {"kernel_shape": [size] * 2, "strides": [stride] * 2}
            window |= {"dilations": [dilation] * 2, "pads": [size // 2 * dilation] * 4}
            for outputs in (1, 11):
                filters = weights(outputs, channels, size, size)
                yield Case("Conv", [image, filters], window, f"{name} to {outputs}")
            depthwise, filters = window | {"group": channels}, weights(channels, 1, size, size)
            yield Case("Conv", [image, filters], depthwise, f"{name} depthwise")
            yield Case("ConvTranspose", [image, weights(channels, 5, size, size)], window, name)
            for operator in ("MaxPool", "AveragePool") if dilation == 1 else ():
                yield Case(operator, [image], window, name)
        for mode in ("nearest", "linear", "cubic"):
            for scale in (0.37, 2.9):
                operands = [image, None, np.float32([1, 1, scale, scale])]
                yield Case("Resize", operands, {"mode": mode}, label(image, mode, scale))
        yield Case("GlobalMaxPool", [image], {}, label(image))
        yield Case("InstanceNormalization", [image, *[weights(channels)] * 2], {}, label(image))
        yield Case("Transpose", [image], {"perm": [0, 2, 3, 1]}, label(image))
    for channels, outputs, size, stride in ((1, 1, 1021, 1), (1, 514, 512, 160), (31, 31, 7, 1)):
        operands = [(1, channels, 16_001), weights(outputs, channels, size)]
        yield Case("Conv", operands, {"strides": [stride]}, label("1-D", channels, outputs, size))
    volume = (1, 5, 17, 29, 31)
    yield Case("Conv", [volume, weights(7, 5, 3, 3, 3)], {"pads": [1] * 6}, "3-D")
    yield Case("MaxPool", [volume], {"kernel_shape": [2] * 3, "strides": [2] * 3}, "3-D")


def forest(trees: Sequence[tuple[int, bool]], examples: int, variant: str) -> Case:
    """Each tree is a depth, and whether it is full. Otherwise every left child is a leaf."""
    columns = []
    for number, (depth, is_full) in enumerate(trees):
        ids = np.arange(2 ** (depth + 1) - 1 if is_full else 2 * depth + 1)
        left = 2 * ids + 1 if is_full else ids + 1
        is_leaf = (left + 1 >= len(ids)) | (ids % 2 * (not is_full) == 1)
        columns.append([np.full_like(ids, number), ids, left * ~is_leaf, is_leaf])
    tree, node, left, is_leaf = np.concatenate(columns, 1)
    leaves = np.flatnonzero(is_leaf)
    attributes = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": indices(20, len(node)),
        "nodes_values": weights(len(node)),
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_truenodeids": left,
        "nodes_falsenodeids": (left + 1) * (1 - is_leaf),
        "target_treeids": tree[leaves],
        "target_nodeids": node[leaves],
        "target_ids": leaves * 0,
        "target_weights": weights(len(leaves)),
    }
    lists = {name: array.tolist() for name, array in attributes.items()} | {"n_targets": 1}
    return Case("TreeEnsembleRegressor", [(examples, 20)], lists, variant, domain="ai.onnx.ml")


def forests() -> Iterator[Case]:
    for examples in (1, 101):
        yield forest([(6, True)] * 500 + [(200, False)], examples, f"one deep, {examples}")
        yield forest([(100, False)] * 100, examples, f"all deep, {examples}")
    yield forest([(12, True)] * 122, 101, "a million nodes")


def measure(case: Case, folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    """The ratio to the fastest peer that is right, for each kind of axes. 0 is a wrong answer."""
    paths = {kind: folder / f"{kind}.onnx" for kind in KINDS}
    for kind, path in paths.items():
        onnx.save(case.model(is_dynamic=kind == "dynamic"), path)
    shapes = (x for x in case.operands if isinstance(x, tuple))
    inputs = [{"shape": x, "dtype": "float32", "fill": "noise"} for x in shapes]
    entry, calls = Entry(paths["static"], "", "fp32", inputs, folder), {}
    options = common.ulna_options(arguments) | {"threads": arguments.threads, "cache_dir": False}
    started = time.perf_counter()
    for kind, path in paths.items():
        calls[kind] = partial(ulna.load(path, specialize=False, **options).run, *entry.arrays)
    load_seconds = (time.perf_counter() - started) / len(paths)
    for peer in peers_for(entry.path, arguments.peer):
        try:
            calls[peer.name] = peer(entry.path, arguments.threads).bind(entry.arrays)
            calls[peer.name]()
        except Exception:
            calls.pop(peer.name, None)
    right = {name: call for name, call in calls.items() if entry.check(as_list(call())).holds}
    seconds = {name: t.median for name, t in time_interleaved(right, arguments.seconds, 3).items()}
    best = min(each for name, each in seconds.items() if name not in KINDS)
    ratios = {kind: best / seconds[kind] if kind in seconds else 0 for kind in KINDS}
    return {"peer_seconds": best, "load_seconds": load_seconds, "ratios": ratios}


def main(argv: Sequence[str] | None = None) -> int:
    parser = common.parser_for(__doc__, reads_catalog=False)
    parser.add_argument("--seconds", type=float, default=0.02, help="for each engine and model")
    arguments = parser.parse_args(argv)
    common.limit_peers(arguments)
    results = {}
    common.print_row([f"{'model':<64}", "peer", *KINDS, "load"])
    with tempfile.TemporaryDirectory() as folder:
        for cases in (selections, along_axes, products, windows, forests):
            for case in cases():
                name = f"{case.operator} {case.variant}"
                if any(fnmatch(name, glob) for glob in arguments.only or "*"):
                    found = results[name] = measure(case, Path(folder), arguments)
                    ratios = (f"{x:.2f}x" if x else "wrong" for x in found["ratios"].values())
                    peer, load = (format_seconds(found[f"{x}_seconds"]) for x in ("peer", "load"))
                    common.print_row([f"{name:<64}", peer, *ratios, load])
    for kind in KINDS:
        ratios = {name: result["ratios"][kind] for name, result in results.items()}
        behind = [name for name, ratio in ratios.items() if ratio * ALLOWED_GAP < 1]
        mean = common.capped_mean(filter(None, ratios.values()))
        print(f"\n{kind}: {mean:.2f}x; {len(behind)} of {len(ratios)} are under 1/{ALLOWED_GAP}")
    common.save(arguments, {"models": results})
    return int(not all(all(result["ratios"].values()) for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
