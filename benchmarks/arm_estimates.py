"""Estimate how busy Ulna's inner loops keep an Arm core's vector pipes, with llvm-mca.

These are static estimates from LLVM's scheduling models, not timings.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from ulna.backends.cpu.generate import generate_code
from ulna.backends.cpu.isa.registry import instruction_set
from ulna.backends.cpu.machine import Machine
from ulna.ir.graph import Graph
from ulna.ir.nodes import constant
from ulna.ir.types import FLOAT32, INT8, DType, TensorType
from ulna.ops.contraction import Conv

# Each core's instruction set, and its number of vector pipes.
CORES = {"neoverse-n1": ("neon-dot", 2), "neoverse-v2": ("neon-i8mm", 4)}
# Each layer's image side, input channels, output channels, kernel size and stride.
LAYERS = ((56, 144, 24, 1, 1), (14, 96, 576, 1, 1), (7, 960, 320, 1, 1), (56, 64, 128, 3, 2))
_MULTIPLY = re.compile(r"^\s*(fmla|sdot|smmla)\b", re.MULTILINE)
_ITERATIONS = 200


def inner_loop(isa: str, dtype: DType, layer: tuple[int, ...]) -> str:
    """The assembly of the loop that has the most multiply-adds."""
    side, inputs, outputs, window, stride = layer
    weights = np.random.default_rng(0).integers(-127, 128, (outputs, window, window, inputs))
    op = Conv((stride, stride), ((0, 0), (0, 0)), (1, 1))
    image = TensorType((1, side, side, inputs), dtype)
    graph = Graph.trace(lambda x: op(x, constant(weights, dtype)), [image])
    assembly = generate_code(graph, Machine(instruction_set(isa, "aarch64"))).module.assembly()
    return max(_loops(assembly), key=lambda loop: len(_MULTIPLY.findall(loop)))


def _loops(assembly: str) -> Iterator[str]:
    blocks = re.split(r"^(\.LBB\w+):", assembly, flags=re.MULTILINE)
    for label, block in zip(blocks[1::2], blocks[2::2], strict=True):
        if back := re.search(rf"^\s*(b\.\w+|cbnz)\s.*{re.escape(label)}\b", block, re.MULTILINE):
            yield block[: back.start()]


def share_of_pipes(loop: str, core: str, program: str) -> float:
    command = [program, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={_ITERATIONS}"]
    report = subprocess.run(command, input=loop, capture_output=True, text=True, check=True).stdout
    cycles = int(re.findall(r"Total Cycles:\s*(\d+)", report)[0])
    return len(_MULTIPLY.findall(loop)) * _ITERATIONS / CORES[core][1] / cycles


def spills(loop: str) -> int:
    return len(re.findall(r"\[sp\b|Spill|Reload", loop))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llvm-mca", default="llvm-mca-22", metavar="PROGRAM")
    program = parser.parse_args(argv).llvm_mca
    for core, (isa, _) in CORES.items():
        for dtype in (FLOAT32, INT8):
            for layer in LAYERS:
                loop = inner_loop(isa, dtype, layer)
                share = share_of_pipes(loop, core, program)
                print(f"{core:12} {dtype!s:8} {layer!s:24} {share:4.0%}  {spills(loop)} spills")
    return 0


if __name__ == "__main__":
    sys.exit(main())
