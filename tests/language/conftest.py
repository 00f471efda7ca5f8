import pytest

import ulna
from tests.language.models import AB, save_random_model, save_scripted_model


@pytest.fixture(scope="session")
def random_file(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("language") / "random.gguf")


@pytest.fixture(scope="session")
def scripted_file(tmp_path_factory):
    """It replies "Hi é😀\\tab!" in a chat, and it goes on with "0120120..." for ever."""
    reply = [*":Hi é😀\t".encode(), AB, *b"!"]
    path = tmp_path_factory.mktemp("language") / "scripted.gguf"
    return save_scripted_model(path, reply, b"0120", b"~\x1b[\xffJ")


@pytest.fixture
def lm(random_file):
    return ulna.LanguageModel(random_file)


@pytest.fixture
def scripted(scripted_file):
    return ulna.LanguageModel(scripted_file)
