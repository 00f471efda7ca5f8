"""Many runs from eight threads, and many loads and closes, with the memory that they leave held.

python -m tests.safety.endure --runs 1000000 --loads 1000
"""

import argparse
import resource
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ulna
from tests.safety import extremes

THREADS = 8
MOST_GROWTH = 4 << 20


def growth(work, count):
    """The resident bytes that `work(count)` adds, after a tenth as much has warmed it up."""

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    work(count // 10)
    before = resident()
    work(count)
    return resident() - before


def endure(run_count, load_count):
    """The resident bytes that the runs add, and that the loads do. Every result is checked."""
    data, arrays = extremes.dense_chain(6), extremes.noise(THREADS, 1, 16) + 1
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(THREADS) as pool:
        model = ulna.load(data, cache_dir=cache)
        wanted = [model.run(x)["y"].tobytes() for x in arrays]
        assert len(set(wanted)) == THREADS

        def runs(count):
            def share(x, expected):
                return all(model.run(x)["y"].tobytes() == expected for _ in range(count // THREADS))

            assert all(pool.map(share, arrays, wanted))

        def loads(count):
            for _ in range(count):
                with ulna.load(data, cache_dir=cache) as again:
                    assert again.run(arrays[0])["y"].tobytes() == wanted[0]

        return growth(runs, run_count), growth(loads, load_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--loads", type=int, default=1000)
    counts = vars(parser.parse_args())
    added = endure(*counts.values())
    for (name, count), size in zip(counts.items(), added, strict=True):
        print(f"{count:,} {name}, all right, added {size >> 10} kB")
    raise SystemExit(max(added) > MOST_GROWTH)


if __name__ == "__main__":
    main()
