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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--loads", type=int, default=1000)
    arguments = parser.parse_args()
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

        for work, count in ((runs, arguments.runs), (loads, arguments.loads)):
            added = growth(work, count)
            print(f"{count:,} {work.__name__}, all right, added {added >> 10} kB", flush=True)
            assert added < MOST_GROWTH


if __name__ == "__main__":
    main()
