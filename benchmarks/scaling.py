"""How the time and the memory of a cold load grow with a model, each in a new process."""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.safety import extremes, tflite_chains

_LOAD = """
import sys, time, ulna
from ulna.backends.cpu import compiler
from ulna.formats.{format} import reader
start = time.process_time()
ulna.load(sys.argv[1], backends=["cpu"], cache_dir=False, threads=1)
seconds = time.process_time() - start
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(seconds, int(peak.split()[1]) >> 10)
"""
FORMATS = {"onnx": extremes, "tflite": tflite_chains}
KINDS = ("elementwise", "dense", "convolution", "quantized", "forked", "conditional", "weights")
LAYERS, MEGABYTES = (1000, 10_000), (100, 1000)


def model(format: str, kind: str, size: int) -> bytes:
    chains = FORMATS[format]
    if kind == "weights":
        return chains.dense_chain(size // 2, width=1024)
    return getattr(chains, f"{kind}_chain")(size)


def cold_load(format: str, kind: str, size: int) -> tuple[float, float]:
    """The CPU seconds of a load, without imports, and the process's peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"model.{format}")).write_bytes(model(format, kind, size))
        command = [sys.executable, "-c", _LOAD.format(format=format), str(path)]
        seconds, megabytes = map(float, subprocess.check_output(command).split())
    return seconds, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=KINDS, nargs="+", default=KINDS)
    parser.add_argument("--formats", choices=FORMATS, nargs="+", default=list(FORMATS))
    arguments = parser.parse_args()
    print("| Model | Format | 1,000 layers, or 100 MB | 10,000 layers, or 1 GB | Time grew |")
    print("|---|---|---|---|---|")
    for kind, format in itertools.product(arguments.only, arguments.formats):
        loads = [cold_load(format, kind, n) for n in (MEGABYTES if kind == "weights" else LAYERS)]
        cells = [f"{seconds:.1f} s, {megabytes:,.0f} MB" for seconds, megabytes in loads]
        growth = f"{loads[1][0] / loads[0][0]:.1f} times"
        print("|", " | ".join([kind, format, *cells, growth]), "|", flush=True)


if __name__ == "__main__":
    main()
