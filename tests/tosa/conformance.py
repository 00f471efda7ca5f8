"""Run Arm's conformance cases: `python -m tests.tosa.conformance [OPERATOR ...]`.

Cases and the reference model's results, in double precision, are made once and kept in the folder.
Valid cases must pass Arm's own verifier on each backend. Invalid ones must be refused.
"""

import argparse
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import ulna
from tests.support.resources import ROOT
from tests.tosa import arm
from ulna.tosa.schema import OPERATORS

BACKENDS = ("reference", "cpu")
EXTENSIONS = ("int16", "doubleround", "controlflow", "variable", "fft")
# The generator has no cases of its own for these.
_WITHOUT_CASES = ("CUSTOM", "CONST_SHAPE", "VARIABLE", "VARIABLE_READ", "VARIABLE_WRITE")
NAMES = [kind.lower() for kind in OPERATORS if kind not in _WITHOUT_CASES]


def generate(operator, folder):
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        arm.call(
            arm.python().with_name("tosa_verif_conformance_generator"),
            *("--operators", operator, "--tosa-version", "1.0.2", "--output-type", "binary"),
            *("--extension", *(f"tosa-ext-{name}" for name in EXTENSIONS)),
            *("--build-directory", f"{scratch}/build", "--output-directory", f"{scratch}/cases"),
        )
        Path(scratch, "cases").rename(folder)


def generate_small(operators, validity, folder):
    """Small "positive" or "negative" cases, straight from the program under the generator."""
    few = ("--test-selection-criteria", "default", "--maximum-tests", 1, "--target-rank", 3, 4, 5)
    arm.call(
        arm.python().with_name("tosa_verif_build_tests"),
        *("-o", folder, "--seed", 1, "--tosa-version", "1.0.2", "--test-type", validity),
        *("--filter", f"^({'|'.join(operators)})(_[0-9x]+|_const|_binary)?$"),
        *("--extension", *(f"tosa-ext-{name}" for name in EXTENSIONS)),
        *("--tensor-dim-range", "2,7", "--no-special-tests", "--num-rand-permutations", 2),
        *("--max-conv-padding", 1, "--max-conv-dilation", 1, "--max-conv-stride", 1),
        *("--max-resize-output-dim", 40, *(few if validity == "positive" else ())),
    )


def cases_in(folder, count=None):
    """The descriptions of all the cases, or of a seeded sample."""
    found = sorted(folder.rglob("desc.json"))
    return random.Random(0).sample(found, count) if count and count < len(found) else found


def outcome(description):
    """ "passed" or "refused" if Ulna does right by a case, and otherwise what it did."""
    case = json.loads(description.read_text())
    try:
        graph = ulna.read(description.with_name(case["tosa_file"]))
    except ulna.UlnaError as error:
        return "refused" if case["expected_failure"] else f"refused a valid case: {error}"
    if case["expected_failure"]:
        return f"accepted an invalid case: {case.get('expected_failure_desc')}"
    if not all(description.with_name(file).exists() for file in case["ofm_file"]):
        arm.call(
            arm.packaged("tosa_reference_model"), "--test_desc", description, "--precise_mode=1"
        )
    inputs = {
        name: _retyped(np.load(description.with_name(file)), graph.inputs[name].dtype)
        for name, file in zip(case["ifm_name"], case["ifm_file"], strict=True)
    }
    for backend in BACKENDS:
        outputs = ulna.compile(graph, backends=[backend], cache_dir=False, threads=1).run(inputs)
        for name, file in zip(case["ofm_name"], case["ofm_file"], strict=True):
            if fault := _verify(description, name, outputs[name], description.with_name(file)):
                return f"wrong on {backend}: {fault}"
    return "passed"


def _retyped(array, dtype):
    return array.view(dtype) if array.itemsize == dtype.itemsize else array.astype(dtype)


def _verify(description, name, result, expected):
    if result.dtype.kind in "iub":
        wanted = _retyped(np.load(expected), result.dtype).reshape(result.shape)
        return None if np.array_equal(result, wanted) else f"{np.sum(result != wanted)} differ"
    own, bounds = expected.with_name("ulna.npy"), expected.with_name(f"bounds_{expected.name}")
    np.save(own, result)
    done = arm.call(
        arm.packaged("tosa_verify"),
        *("--test_desc", description, "--ofm_name", name),
        *("--imp_result_file", own, "--ref_result_file", expected),
        *(("--bnd_result_file", bounds) if bounds.exists() else ()),
        check=False,
    )
    return " ".join((done.stdout + done.stderr).split())[:300] if done.returncode else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=NAMES, metavar="OPERATOR")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "tosa-conformance")
    parser.add_argument("--sample", type=int, metavar="N", help="only N cases of each operator")
    arguments, totals = parser.parse_args(), Counter()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for operator in arguments.operators:
        folder, counts = arguments.folder / operator, Counter()
        if not folder.exists():
            generate(operator, folder)
        for description in cases_in(folder, arguments.sample):
            found = outcome(description)
            if found not in ("passed", "refused"):
                print(f"  {description.parent.name}: {found}")
                found = "failed"
            counts[found] += 1
        print(operator, dict(counts), flush=True)
        totals += counts
    print("in all", dict(totals))
    return 1 if totals["failed"] or not totals else 0


if __name__ == "__main__":
    sys.exit(main())
