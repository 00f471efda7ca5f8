"""The small valid models of the other tests, as files, each with inputs that suit it."""

import re
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ulna

_LARGEST_NODE_CASE = 4096
_RANDOM_GRAPHS = 300


class Seed(NamedTuple):
    name: str
    data: bytes
    arrays: list


def _tflite():
    from tests.quantization import files, test_integer_recurrent
    from tests.support.tflite_files import write
    from tests.tflite import test_control_flow as flow
    from tests.tflite.test_files import ENCODINGS
    from tests.tflite.test_operators import CASES

    def of_case(case):
        arrays = [x.array(n) for n, x in enumerate(case.subgraphs[0].inputs)]
        return Seed(case.name, write(*case.subgraphs), arrays)

    def recurrent(name):
        data, runs = test_integer_recurrent.drawn(name, 0)
        return Seed(name, data, runs[0])

    # Encodings, control flow and state have the most ways to go wrong, and the fewest cases.
    for case in CASES + 4 * ENCODINGS + 10 * (flow.COMPILED_WHOLE + flow.RUN_BY_THE_HOST):
        yield partial(of_case, case)
    for name in files.MAKERS:
        yield lambda name=name: Seed(name, *files.drawn(name, 0))
    for name in 2 * [*test_integer_recurrent.LAYERS]:
        yield partial(recurrent, name)


def _onnx():
    from tests.onnx import test_control_flow as flow
    from tests.onnx import test_core_operators as core
    from tests.onnx import test_families as families
    from tests.onnx import test_microsoft_floats as microsoft
    from tests.support.onnx_cases import node_cases
    from tests.support.onnx_text import parsed

    def of_operator(one, symbolic):
        return Seed(str(one), one.model(symbolic), list(one.feed.values()))

    def of_text(text):
        arrays = [np.ones((2, 3), np.float32), np.array(3)]
        return Seed("text", parsed(text).SerializeToString(), arrays)

    others = core.quantizer_operators, microsoft.fusions, microsoft.attention
    for family in (*core.FAMILIES, *families.FAMILIES, *others, microsoft.grouped_queries):
        for one in family():
            yield from (partial(of_operator, one, symbolic) for symbolic in (False, True))
    for case in node_cases():
        if len(case.model) + sum(array.nbytes for array in case.inputs) <= _LARGEST_NODE_CASE:
            yield partial(Seed, case.name, case.model, case.inputs)
    texts = [
        flow.branching("Neg(doubled)", "Mul(x, doubled)"),
        flow.branching("Transpose(doubled)", "Concat <axis = 0> (x, doubled)"),
        *(
            flow.looping(body + end, stacks=stacks)
            for body in (flow.ADDS, flow.GROWS)
            for end in (flow.ENDLESS, flow.STOPS)
            for stacks in (False, True)
        ),
        # Scans, sequences, functions, and sizes that come from data.
        *re.findall(r'= """(\s*main .*?)"""', Path(flow.__file__).read_text(), re.DOTALL),
    ]
    # Doubled braces mark a template for `str.format`, which is not yet a model.
    yield from (partial(of_text, text) for text in 12 * texts if "{{" not in text)


def _written(suffix):
    """The builder's layers, and graphs of several, in a format that Ulna writes."""
    from tests.builder.cases import CASES
    from tests.support.graphs import random_case

    def saved(name, graph, arrays):
        shapes = {name: x.shape for name, x in zip(graph.inputs, arrays, strict=True)}
        with tempfile.TemporaryDirectory() as folder:
            try:
                ulna.write(graph, path := Path(folder, f"seed.{suffix}"), input_shapes=shapes)
            except ulna.UnsupportedError:
                return None
            return Seed(name, path.read_bytes(), arrays)

    def of_number(number):
        case = random_case(number)
        return saved(case.name, case.graph, case.runs[0])

    for case in CASES:
        yield lambda case=case: saved(case.name, case.graph(), case.arrays)
    yield from (partial(of_number, number) for number in range(_RANDOM_GRAPHS))


FORMATS = {"tflite": _tflite, "onnx": _onnx}
FORMATS |= {suffix: partial(_written, suffix) for suffix in ("armnn", "tosa")}


@cache
def _makers(format):
    """Each gives a seed, or None if the format cannot hold it. A short run needs few of them."""
    return [cache(make) for make in FORMATS[format]()]


def all_seeds(format):
    return [seed for make in _makers(format) if (seed := make())]


def random_seed(random, format):
    return random.choice(_makers(format))() or random_seed(random, format)
