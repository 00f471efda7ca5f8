from pathlib import Path

import numpy as np
import pytest

from ulna import InputError
from ulna.tools.labels import fit_labels, read_labels
from ulna.tools.results import top_classes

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


@pytest.mark.parametrize("names", [["0", "1", "2"], ["1 euro", "2 euros", "coin"], ["20 km/h"]])
def test_names_may_begin_with_numbers(names):
    assert read("\n".join(names)) == names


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
