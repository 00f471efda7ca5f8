"""`ulna compile`."""

from ulna.cli.console import show
from ulna.cli.parameters import LoadOptions, ModelPath


def compile(model: ModelPath, loading: LoadOptions) -> None:
    """Fill the cache ahead of time, as in a container build."""
    from ulna.api import fill_cache

    folder = fill_cache(model, **loading.keywords(model))
    show(f"The model is compiled in {folder}")
