"""The files of `write_samples`, and ways to change them."""

import io
import json
import zipfile
from functools import cache
from pathlib import Path

import numpy as np

from ulna.formats.pt2.archive import Archive, pack

NAMES = ["images", "images_core", "text", "text_core", "recurrent", "selecting", "counter"]
NAMES.append("guarded")
GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


@cache
def read(member):
    return zipfile.ZipFile(Path(__file__).with_name("samples.zip")).read(member)


def runs_of(name):
    """The inputs of each run, with PyTorch's results."""
    runs = {}
    for key, array in np.load(io.BytesIO(read(f"{name}.npz"))).items():
        run, side, _ = key.split()
        runs.setdefault(run, ([], []))[side == "out"].append(array)
    return list(runs.values())


def members_of(name):
    archive = Archive(read(f"{name}.pt2"))
    return {member: bytes(archive.read(member)) for member in archive.members}


def edited(name, member, change):
    """The sample's file, after `change(document)` has been called on one of its JSON members."""
    members = members_of(name)
    change(document := json.loads(members[member]))
    return pack(members | {member: json.dumps(document).encode()})
