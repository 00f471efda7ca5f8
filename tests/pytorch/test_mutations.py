"""Changed .pt2 files load and run between guard pages, or are refused with a foreseen error.

python -m tests.pytorch.test_mutations 20000
"""

import collections
import copy
import re
import sys
from random import Random

from tests.pytorch.samples import GRAPH, NAMES, WEIGHTS, edited, read, runs_of
from tests.safety.mutations import REALS, integer
from tests.safety.seeds import Seed
from tests.safety.trial import SOUND, outcomes, report
from ulna.formats.pt2.operators import translations

ODD = (None, True, "", [], {}, 1.5, 2**70, {"as_none": True}, {"as_ints": []}, {"as_float": "NaN"})


def places_in(item):
    """Each container below `item`, with each of its keys."""
    keys = item if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ()
    for key in keys:
        if key not in ("metadata", "module_call_graph", "device", "hint"):
            yield item, key
            yield from places_in(item[key])


def change_somewhere(random, document):
    graph = document.get("graph_module", {}).get("graph")
    part = random.choice(graph["nodes"]) if graph and random.random() < 0.7 else document
    places = list(places_in(document))
    container, key = random.choice(list(places_in(part)))
    old = container[key]
    if "target" in part and random.random() < 0.3:
        part["target"] = random.choice(sorted(translations()))
    elif random.random() < 0.15:
        container[key] = random.choice(ODD)
    elif type(old) is int:
        container[key] = integer(random, old, 64)
    elif type(old) is float:
        container[key] = random.choice(REALS)
    elif isinstance(old, str) and "Integer(" in old:
        container[key] = re.sub(r"(?<=Integer\()\d+", str(integer(random, 2, 64)), old, count=1)
    elif isinstance(container, list) and random.random() < 0.5:
        container[key : key + 1] = [old] * random.choice((0, 2))
    else:
        alike = [c[k] for c, k in places if k == key and type(c[k]) is type(old)]
        container[key] = copy.deepcopy(random.choice(alike))
    if "outputs" in part and graph and random.random() < 0.5:
        # With sizes that it has to learn, the reader cannot refuse the change for their sake.
        for number, meta in enumerate(graph["tensor_values"].values()):
            if isinstance(meta, dict) and number > len(graph["inputs"]):
                meta["sizes"] = [
                    {"as_expr": {"expr_str": f"unknown_{number}_{axis}"}}
                    for axis in range(len(meta["sizes"]))
                ]


def case(number):
    random, name = Random(number), NAMES[number % len(NAMES)]
    if random.random() < 0.1:
        data = bytearray(read(f"{name}.pt2"))
        # The directory of the ZIP file is at its end.
        data[-random.randrange(1, 1500)] ^= 1 << random.randrange(8)
    else:
        member = WEIGHTS if name.startswith(("images", "text")) and number % 5 == 0 else GRAPH
        data = edited(name, member, lambda document: change_somewhere(random, document))
    return Seed(name, bytes(data), runs_of(name)[0][0]), random


def test_a_mutated_file_runs_or_is_refused():
    found = dict(outcomes(case, range(48)))
    assert {n: outcome for n, outcome in found.items() if outcome.kind not in SOUND} == {}
    counts = collections.Counter(outcome.kind for outcome in found.values())
    assert min(counts["ran"], counts["refused"]) > 3


if __name__ == "__main__":
    sys.exit(report(case, range(int(sys.argv[1]))))
