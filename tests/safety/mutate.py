"""Mutated models, through reading, compiling for `cpu`, and a run between guard pages.

python -m tests.safety.mutate --cases 100000
python -m tests.safety.mutate --first 4711 --cases 1 --save model.bin
"""

import argparse
from pathlib import Path
from random import Random

from tests.safety.mutations import mutated
from tests.safety.seeds import FORMATS, all_seeds, random_seed
from tests.safety.trial import report

# The formats that users bring have the most operators.
_TURNS = ("tflite", "onnx", "armnn", "onnx", "tflite", "onnx", "tosa")
_WORTH_MAKING_ALL_SEEDS = 5000


def case(number):
    """The changed seed, and the generator for all else, of the case with this number."""
    random, format = Random(number), _TURNS[number % len(_TURNS)]
    return mutated(random, format, random_seed(random, format)), random


def prepare_seeds(cases):
    """What the children inherit, they need not each make."""
    for format in FORMATS:
        all_seeds(format) if cases > _WORTH_MAKING_ALL_SEEDS else random_seed(Random(0), format)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--save", type=Path, help="where to write the first case's file")
    arguments = parser.parse_args()
    if arguments.save:
        arguments.save.write_bytes(case(arguments.first)[0].data)
    prepare_seeds(arguments.cases)
    raise SystemExit(report(case, range(arguments.first, arguments.first + arguments.cases)))


if __name__ == "__main__":
    main()
