"""What the checks of `torch.compile` share. They load it as a plugin, for its fixtures.

PYTEST_DONT_REWRITE, since it is imported before it is loaded.
"""

import pytest
import torch
from torch import nn

from tests.pytorch.settings import QUICK
from ulna import api


@pytest.fixture
def models(monkeypatch):
    """The models that the backend loads."""
    loaded, load = [], api.load

    def recorded(*source, **options):
        loaded.append(load(*source, **options))
        return loaded[-1]

    monkeypatch.setattr(api, "load", recorded)
    return loaded


@pytest.fixture
def logged(caplog):
    return lambda: " ".join(x.getMessage() for x in caplog.records if x.name.startswith("ulna"))


def compiled(function, options=QUICK, **keywords):
    return torch.compile(function, backend="ulna", options=options, **keywords)


def small():
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU()).eval()
