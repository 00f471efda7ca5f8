"""The small valid models of the other tests, as files, each with inputs that suit it."""

import tempfile
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ulna


class Seed(NamedTuple):
    name: str
    data: bytes
    arrays: list


def _tflite():
    from tests.quantization.files import MAKERS, drawn
    from tests.support.tflite_files import write
    from tests.tflite import test_control_flow as flow
    from tests.tflite.test_files import ENCODINGS
    from tests.tflite.test_operators import CASES

    # Encodings and control flow have the most ways to go wrong, and the fewest cases.
    for case in CASES + 4 * (ENCODINGS + flow.COMPILED_WHOLE + flow.RUN_BY_THE_HOST):
        arrays = [x.array(n) for n, x in enumerate(case.subgraphs[0].inputs)]
        yield Seed(case.name, write(*case.subgraphs), arrays)
    for name in MAKERS:
        yield Seed(name, *drawn(name, 0))


def _onnx():
    from tests.onnx import test_control_flow as flow
    from tests.onnx import test_core_operators as core
    from tests.onnx import test_families as families
    from tests.onnx import test_microsoft_floats as microsoft
    from tests.support.onnx_text import parsed

    others = core.quantizer_operators, microsoft.fusions, microsoft.attention
    for family in (*core.FAMILIES, *families.FAMILIES, *others, microsoft.grouped_queries):
        for one in family():
            for symbolic in (False, True):
                yield Seed(str(one), one.model(symbolic), list(one.feed.values()))
    x = np.ones((2, 3), np.float32)
    texts = [
        flow.branching("Neg(doubled)", "Mul(x, doubled)"),
        flow.branching("Transpose(doubled)", "Concat <axis = 0> (x, doubled)"),
        *(
            flow.looping(body + end, stacks=stacks)
            for body in (flow.ADDS, flow.GROWS)
            for end in (flow.ENDLESS, flow.STOPS)
            for stacks in (False, True)
        ),
    ]
    for text in 4 * texts:
        yield Seed("flow", parsed(text).SerializeToString(), [x, np.array(3)])


def _written(suffix):
    """The builder's layers, in a format that Ulna writes."""
    from tests.builder.cases import CASES

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"seed.{suffix}")
        for case in CASES:
            with suppress(ulna.UnsupportedError):
                ulna.write(case.graph(), path)
                yield Seed(case.name, path.read_bytes(), case.arrays)


FORMATS = {"tflite": _tflite, "onnx": _onnx}
FORMATS |= {suffix: partial(_written, suffix) for suffix in ("armnn", "tosa")}


@cache
def seeds(format):
    return list(FORMATS[format]())
