from pathlib import Path

import numpy as np
import pytest

from ulna import InputError
from ulna.tools.labels import fit_labels, read_labels
from ulna.tools.outputs.summary import top_classes

NAMES = ["cat", "tabby, tiger cat", "café"]


def read(text, name="labels.txt"):
    Path(name).write_bytes(text.encode())
    return read_labels(Path(name))


@pytest.mark.parametrize(
    "text",
    [
        "cat\ntabby, tiger cat\ncafé",
        "\ufeffcat\r\ntabby, tiger cat\r\ncafé\r\n",
        "cat\rtabby, tiger cat\rcafé\r",
        "\n cat \n\ntabby, tiger cat\t\n\ncafé\n\n\n",
        "0 cat\n1  tabby, tiger cat\n2\tcafé\n",
        "2: café\n0: cat\n1: tabby, tiger cat\n",
        "1,cat\n2,tabby, tiger cat\n3,café\n",
    ],
)
def test_files_as_people_save_them_read_the_same(text):
    assert fit_labels(read(text), 3) == NAMES


@pytest.mark.parametrize(
    "text",
    [
        '["cat", "tabby, tiger cat", "café"]',
        '{"id2label": {"0": "cat", "2": "café", "1": "tabby, tiger cat"}}',
        '{"café": 2, "cat": 0, "tabby, tiger cat": 1}',
        '{"0": ["n01", "cat"], "1": ["n02", "tabby, tiger\xa0cat"], "2": ["n03", "café"]}',
    ],
)
def test_json_has_a_list_or_a_mapping(text):
    assert read(text, "labels.json") == NAMES


@pytest.mark.parametrize(
    "text",
    [
        'index,mid,display_name\n0,/m/a,cat\n1,/m/b,"tabby, tiger cat"\n2,/m/c,café\n',
        '"0","cat",\n,,\n"1","tabby, tiger\xa0cat",\n"2","café",\n',
        'cat\n"tabby, tiger cat"\ncafé\n',
        "0;cat\n1;tabby, tiger cat\n2;café\n",
        "id;mid;name\n0;/m/a;cat\n1;/m/b;tabby, tiger cat\n2;/m/c;café\n",
        "Pets\n\nid\tLabel\tnote\n0\tcat\tok\n1\ttabby, tiger cat\t\n2\tcafé\tok\n",
        'animal,number\ncafé,2.0\ncat,0.0\n"tabby,\ntiger cat",1.0\n',
    ],
)
def test_csv_may_have_headings_and_more_columns(text):
    assert read(text, "labels.csv") == NAMES


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.txt", "\n\n", "no names"),
        ("a.csv", "", "no names"),
        ("a.csv", "id,english,french\n0,cat,chat\n", "the heading 'name'"),
        ("a.json", '{"99999999999": "cat"}', "class numbers below"),
        ("a.json", '{"cat": "dog"}', "a mapping between numbers and names"),
        ("a.json", '{"cat": 50, "dog": 7}', "its own index"),
        ("a.json", '{"cat": 0, "dog": 0}', "its own index"),
        ("a.json", '[{"id": 1}]', "expected a name"),
        ("a.json", "[" * 100_000, "cannot read"),
    ],
    ids=lambda text: text[:20],
)
def test_a_file_that_is_unclear_gets_a_message(name, text, words):
    with pytest.raises(InputError, match=words):
        read(text, name)


def test_a_column_of_counts_does_not_order_the_classes():
    assert read("cat,50\ndog,1\nowl,7\n", "labels.csv") == ["cat, 50", "dog, 1", "owl, 7"]


def test_a_gap_keeps_its_place():
    assert fit_labels(read("0 cat\n2 dog\n"), 3) == ["cat", "", "dog"]
    assert fit_labels(read("cat\n\ndog\n"), 3) == ["cat", "", "dog"]


@pytest.mark.parametrize("file", ["labels.txt", "labels.csv"])
@pytest.mark.parametrize(
    "names",
    [
        ["0", "1", "2"],
        ["1", "10", "2"],
        ["1 euro", "2 euros", "coin"],
        ["1 euro", "10 cent", "2 euro", "20 cent"],
        ["1 cent", "1 euro", "2 cent"],
        ["1 star", "2 stars", "3 stars", "4 stars", "5 stars"],
        ["0 fingers", "1 finger", "2 fingers"],
        ["1 penny", "5 nickel", "10 dime", "25 quarter"],
        ["1 ace", "3 trey", "2 deuce", "5 cinque"],
        sorted(f"{n} {letter}" for n, letter in enumerate("abcdefghijkl", 1)),
        ["20 km/h", "30 km/h", "100 km/h"],
        ["1990 sedan", "2004 coupe"],
        ["1:1", "4:3", "16:9"],
        ["0.5 l", "1.5 l"],
        ["1 euro"],
    ],
    ids=" | ".join,
)
def test_names_may_begin_with_numbers(names, file):
    assert read("\n".join(names), file) == names


@pytest.mark.parametrize("form", ["{}  {}", "{}: {}", "{}:{}", "{}\t{}", "{}. {}", "{},{}"])
def test_indices_may_have_gaps_as_cocos_do(form):
    names = {1: "person", 2: "bicycle", 3: "car", 5: "stop sign", 7: "2 seater"}
    labels = read("\n".join(form.format(*item) for item in names.items()))
    assert fit_labels(labels, 5) == list(names.values())
    assert fit_labels(labels, 8) == [names.get(n, "") for n in range(8)]


@pytest.mark.parametrize(
    ("file", "text", "names"),
    [
        ("a.txt", "0: 1 euro\n1: 10 cent", ["1 euro", "10 cent"]),
        ("a.txt", "0 0\n1 1\n2 2", ["0", "1", "2"]),
        ("a.txt", "2 cat\n0 dog\n1 owl", ["dog", "owl", "cat"]),
        ("a.txt", "1,000 yen\n5,000 yen\n100,50 yen", ["1,000 yen", "5,000 yen", "100,50 yen"]),
        ("a.csv", "1,euro\n10,cent\n2,euro", ["1, euro", "10, cent", "2, euro"]),
        ("a.csv", "cat,1\ndog,1\nowl,2", ["cat, 1", "dog, 1", "owl, 2"]),
        ("a.csv", "id,name\n0,20\n1,100\n2,30", ["20", "100", "30"]),
        ("a.json", '{"1": 0, "10": 1, "2": 2}', ["1", "10", "2"]),
        ("a.json", '{"2": 0, "1": 1}', ["2", "1"]),
        ("a.json", '{"0": 100, "1": 20}', ["100", "20"]),
        ("a.json", '{"id2label": {"0": 2, "1": 0, "2": 1}}', ["2", "0", "1"]),
    ],
)
def test_indices_are_told_from_numbers_in_names(file, text, names):
    assert read(text, file) == names


def test_only_the_background_class_may_be_missing_or_extra():
    names = [f"class {n}" for n in range(1000)]
    assert fit_labels(["background", *names], 1000) == names
    assert fit_labels(names, 1001) == ["background", *names]
    assert fit_labels(["title", *names], 1000) is None
    assert fit_labels(NAMES, 4) is None


def test_logits_become_probabilities():
    best, second = top_classes(np.log([1.0, 6.0, 3.0]), NAMES, 2)
    assert (best.number, second.number) == (1, 2)
    assert best.probability == pytest.approx(0.6)
    assert top_classes(np.array([0.1, 0.2, 0.1]), NAMES, 1)[0].probability == 0.2


def test_integers_without_a_scale_have_no_probability():
    best, second = top_classes(np.uint8([34, 200, 0]), NAMES, 2)
    assert [best[::2], second[::2], best.probability] == [(1, 200), (0, 34), None]
