"""How the time and the memory of a cold load grow with a model, each in a new process."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.safety import extremes

_LOAD = """
import sys, time, ulna
from ulna.backends.cpu import compiler
from ulna.formats.onnx import reader
start = time.process_time()
ulna.load(sys.argv[1], backends=["cpu"], cache_dir=False, threads=1)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(f"{time.process_time() - start:7.2f} s of CPU {int(peak.split()[1]) >> 10:6} MB at peak")
"""
MODELS = {
    "elementwise": ("layers", (1000, 10_000), extremes.elementwise_chain),
    "dense": ("layers", (1000, 10_000), extremes.dense_chain),
    "convolutions": ("layers", (1000, 10_000), extremes.convolution_chain),
    "weights": ("MB", (100, 1000), lambda size: extremes.dense_chain(size // 2, width=1024)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODELS, nargs="+", default=list(MODELS))
    for name in parser.parse_args().only:
        unit, sizes, make = MODELS[name]
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "model.onnx")).write_bytes(make(size))
                print(f"{name:13}{size:7,} {unit:7}", end="", flush=True)
                subprocess.run([sys.executable, "-c", _LOAD, path], check=True)


if __name__ == "__main__":
    main()
