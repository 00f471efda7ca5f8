"""Options and a fixture that the `check_` files share. They run without a `conftest.py`."""

import pytest
import torch

# The reference backend starts at once, so it suits tests that are not about generated code.
QUICK = {"backends": ["reference"], "cache_dir": False}
COMPILED = {"cache_dir": False, "specialize": False}


@pytest.fixture(autouse=True)
def inference():
    """Each test of a file that imports this has a fresh Dynamo, a fixed seed and no gradients."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
