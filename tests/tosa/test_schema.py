"""Our declarations, beside the schema that tosa-tools carries."""

import re

import pytest

from tests.tosa import arm
from ulna import flatbuffers as fb
from ulna.tosa import schema

CODES = {"int32": "i", "uint32": "I", "ulong": "Q", "bool": "?"}


@pytest.fixture(scope="module")
def declared():
    text = re.sub(r"//.*", "", arm.packaged("tosa.fbs").read_text())
    bodies = re.findall(r"(?:table|enum|union) (\w+)[^{]*\{([^}]*)\}", text)
    return {name: [x.strip() for x in re.split("[;,]", body) if x.strip()] for name, body in bodies}


def members(declared, name):
    return [member.split()[0] for member in declared[name]]


def check(table, theirs, declared):
    assert len(table.fields) <= len(declared[theirs])
    for (name, field), line in zip(table.fields.items(), declared[theirs], strict=False):
        their_name, kind = re.match(r"_?(\w+) *: *([\w\[\]]+)", line).groups()
        assert name == their_name
        if isinstance(field, fb.Choice):
            assert list(field.names) == members(declared, kind)[: len(field.names)]
        elif isinstance(field, fb.Int | fb.Bool | fb.Numbers):
            assert field.code == CODES.get(kind.strip("[]"), "I")
        elif isinstance(field, fb.Child | fb.Children):
            check(field.kind, kind.strip("[]"), declared)
        else:
            kinds = {fb.Text: "string", fb.Texts: "[string]", fb.Vector: "[ubyte]"}
            assert kind == kinds.get(type(field), "Attribute")


def test_the_tables_have_the_schemas_fields(declared):
    check(schema.File, "TosaGraph", declared)


def test_the_operators_have_the_schemas_numbers_and_attributes(declared):
    assert list(schema.OPERATORS) == members(declared, "Op")[1:76]
    for (kind, table), theirs in zip(
        schema.ATTRIBUTES.items(), declared["Attribute"], strict=False
    ):
        assert theirs.lower() == kind.replace("_", "").lower() + "attribute"
        check(table, theirs, declared)
        # CAST's one attribute came after 1.0.
        assert len(table.fields) == len(declared[theirs]) - (kind == "CAST")
