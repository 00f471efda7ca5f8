"""ONNX Runtime writes every default attribute when it saves a model. None may change a result."""

import re
from collections import defaultdict
from functools import cache

import numpy as np
import onnx
import pytest
from onnxruntime.capi import _pybind_state as bindings

import ulna
from tests.onnx import test_core_operators, test_families, test_microsoft_floats
from tests.support.onnx_cases import node_cases
from tests.support.onnx_operator import Operator, integers, normal, stored
from ulna.errors import UnsupportedError
from ulna.formats.onnx.operators import translations
from ulna.formats.onnx.registry import CLASSICAL

microsoft = test_microsoft_floats.microsoft


@cache
def schemas():
    """ONNX Runtime's schemas for each operator, oldest first."""
    found = defaultdict(list)
    for schema in sorted(bindings.get_all_operator_schema(), key=lambda s: s.since_version):
        found[schema.domain, schema.name].append(schema)
    return found


def defaults(schema):
    stated = (onnx.AttributeProto.FromString(a._default_value) for a in schema.attributes.values())
    return [attribute for attribute in stated if attribute.type]


def with_defaults(content):
    """The model of one node with the defaults that it lacks, or None if it lacks none."""
    model = onnx.ModelProto.FromString(content)
    (node,) = model.graph.node
    version = next(entry.version for entry in model.opset_import if entry.domain == node.domain)
    known = [s for s in schemas()[node.domain, node.op_type] if s.since_version <= version]
    given = {attribute.name for attribute in node.attribute}
    added = [a for schema in known[-1:] for a in defaults(schema) if a.name not in given]
    node.attribute.extend(added)
    return model.SerializeToString() if added else None


def other_operators():
    """Those with defaults that the tests of results do not list as an `Operator`."""
    x, codes = normal(2, 4, 3, 3), integers(0, 256, 2, 4, 3, 3, dtype=np.uint8)
    encoding, per_channel = (stored(0.1, "f"), stored(7, np.uint8)), [stored(normal(4))] * 2
    yield microsoft("GroupNorm", normal(2, 3, 3, 4), *per_channel, groups=2, activation=0)
    yield microsoft("GridSample", x, normal(2, 2, 2, 2))
    yield microsoft("TransposeMatMul", x, x)
    yield microsoft("QLinearConv", codes, *encoding, stored(codes), *encoding, *encoding)
    weights = stored(integers(-9, 9, 1, 3, 8, dtype=np.int8))
    recurrence = stored(integers(-9, 9, 1, 2, 8, dtype=np.int8))
    scales = [stored([0.1], "f"), stored([0], np.int8)] * 2
    yield microsoft("DynamicQuantizeLSTM", x[0], weights, recurrence, *[None] * 5, *scales)
    yield Operator("BatchNormalization", 7, normal(3), *[stored([1], "f")] * 4)
    yield Operator("MeanVarianceNormalization", 8, x)
    yield Operator("SimplifiedLayerNormalization", 17, x, stored(normal(3)))
    yield Operator("MaxRoiPool", 17, x, np.float32([[0, 0, 0, 2, 2]]), pooled_shape=[1, 1])
    yield Operator("GlobalLpPool", 17, x)


@cache
def examples():
    """For each operator, the one-node models that the other tests run, with their inputs."""
    families = [
        *(*test_core_operators.FAMILIES, test_core_operators.quantizer_operators),
        *(*test_families.FAMILIES, *test_microsoft_floats.FAMILIES, other_operators),
    ]
    found = defaultdict(list)
    for operator in (operator for family in families for operator in family()):
        found[operator.domain, operator.name].append((operator.model(), [*operator.feed.values()]))
    for case in node_cases():
        if len(case.operators) == 1 and len(onnx.load_from_string(case.model).graph.node) == 1:
            listed = found["", *case.operators]
            listed += [(case.model, case.inputs)] * (len(listed) < 4)
    return found


def has_defaults(key):
    # These do not fit a one-node model with a fixed result. The next test has the rule for them.
    is_covered = key[0] != CLASSICAL and not re.search(
        "Random|Multinomial|(To|From)Sequence", key[1]
    )
    return is_covered and any(map(defaults, schemas()[key]))


@pytest.mark.parametrize("key", sorted(filter(has_defaults, translations())), ids=".".join)
def test_stating_the_defaults_changes_nothing(key):
    assert examples()[key], "add one to other_operators"
    for content, inputs in examples()[key]:
        if stated := with_defaults(content):
            results = (
                ulna.load(model, backends=["reference"], cache_dir=False).run(*inputs).values()
                for model in (stated, content)
            )
            for actual, expected in zip(*results, strict=True):
                assert (actual.shape, actual.tobytes()) == (expected.shape, expected.tobytes())


def test_an_unread_attribute_may_have_the_standards_default(monkeypatch):
    monkeypatch.setitem(translations(), ("", "LeakyRelu"), lambda node: node.input(0))
    assert Operator("LeakyRelu", 16, normal(3), alpha=0.01).load().outputs
    with pytest.raises(UnsupportedError, match="alpha"):
        Operator("LeakyRelu", 16, normal(3), alpha=0.5).load()


def test_a_value_that_is_not_implemented_is_refused():
    packed = stored(np.zeros((1, 1, 8), np.uint8)), stored([[1]], "f")
    sizes = {"K": 16, "N": 1, "block_size": 16}
    microsoft("MatMulNBits", normal(1, 16), *packed, weight_prepacked=0, **sizes).check(False)
    with pytest.raises(UnsupportedError, match="weight_prepacked=1 is not supported"):
        microsoft("MatMulNBits", normal(1, 16), *packed, weight_prepacked=1, **sizes).load()
