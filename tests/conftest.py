import gc
import os
import sys

import pytest

pytest_plugins = ["pytester", "tests.support.outside"]

# With a worker on each core, NumPy's own threads would only spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("it needs Linux")


def pytest_collection_finish():
    """The cases live to the end, so no collection of garbage need look through them."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """The tests, and the processes that they start, leave the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ULNA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def graph_digest():
    """Tests compile one graph under many patches, so only those that undo this cache a graph."""
    from ulna.runtime.sources import GraphSource

    digest = GraphSource.digest
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GraphSource, "digest", lambda *_: None)
        yield digest


@pytest.fixture
def caches_graphs(graph_digest, monkeypatch):
    monkeypatch.setattr("ulna.runtime.sources.GraphSource.digest", graph_digest)


@pytest.fixture
def cpu_plans(monkeypatch):
    """Each plan of an arena that the cpu backend makes."""
    from ulna.backends.cpu import storage

    made, plan = [], storage.plan

    def recording(blocks):
        made.append(plan(blocks))
        return made[-1]

    monkeypatch.setattr(storage, "plan", recording)
    return made
