import numpy as np
import pytest

from ulna import flatbuffers as fb
from ulna.errors import ModelError


class Leaf(fb.Table):
    count = fb.Int(default=7)


class LongerLeaf(Leaf):
    scale = fb.Float()


class Root(fb.Table):
    old = fb.Unused()
    name = fb.Text()
    aliases = fb.Texts()
    shape = fb.Numbers()
    weights = fb.Vector("f", align=16)
    kind = fb.Choice("b", "A B C", default="B")
    flag = fb.Bool(True)
    pair = fb.Struct("I", 2)
    member = fb.Union([Leaf, LongerLeaf])
    child = fb.Child(Leaf)
    children = fb.Children(Leaf)


def sample():
    root = Root(
        name="größe",
        aliases=["a", ""],
        shape=[1, -1],
        weights=np.arange(5),
        kind="A",
        flag=False,
        pair=(3, 4),
        member=LongerLeaf(count=0, scale=0.5),
        children=[Leaf(), Leaf(count=-2)],
    )
    return fb.encode(root, b"TEST")


def contents(data):
    root = fb.decode(Root, data)
    plain = (root.name, root.aliases, root.shape, root.kind, root.flag, root.pair, root.child)
    member = [getattr(root.member, name, None) for name in LongerLeaf.fields]
    return *plain, root.weights.tolist(), member, [leaf.count for leaf in root.children]


def test_what_is_written_is_read():
    plain = ("größe", ("a", ""), (1, -1), "A", False, (3, 4), None)
    assert contents(sample()) == (*plain, [0, 1, 2, 3, 4], [0, 0.5], [7, -2])
    assert fb.has_identifier(sample(), b"TEST")


def test_absent_fields_read_as_their_defaults():
    assert contents(fb.encode(Root())) == ("", (), (), "B", True, None, None, [], [None] * 2, [])


def test_a_vector_is_an_aligned_view_of_the_file():
    data = sample()
    offset = fb.decode(Root, data).weights.ctypes.data - np.frombuffer(data, "B").ctypes.data
    assert 0 < offset < len(data) and offset % 16 == 0


def test_unread_fields_are_known_even_if_undeclared():
    data = fb.encode(LongerLeaf(count=1, scale=2))
    assert fb.decode(Leaf, data).unread() == ["count", "field 1"]
    leaf = fb.decode(LongerLeaf, data)
    assert (leaf.count, leaf.unread()) == (1, ["scale"])


def test_damage_gives_only_model_errors():
    data, refused = sample(), 0
    cut = [data[:n] for n in range(len(data))]
    changed = [
        data[:n] + byte + data[n + 1 :] for n in range(len(data)) for byte in (b"\xff", b"a")
    ]
    for variant in cut + changed:
        try:
            contents(variant)
        except ModelError:
            refused += 1
    assert refused > len(data)
    with pytest.raises(ModelError, match="cut short"):
        contents(data[:40])
