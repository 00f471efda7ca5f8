"""`ulna compile`."""

from ulna.cli.console import show
from ulna.cli.parameters import LanguageOptions, LoadOptions, ModelPath


def compile(model: ModelPath, loading: LoadOptions, language: LanguageOptions) -> None:
    """Fill the cache ahead of time, as in a container build."""
    from ulna.api import fill_cache
    from ulna.language.locations import is_language_model
    from ulna.language.source import open_decoder

    options = loading.keywords(model)
    if is_language_model(model):
        folder = fill_cache(open_decoder(model, **language.keywords(), **options)[0], **options)
    else:
        language.require_none()
        folder = fill_cache(model, **options)
    show(f"The model is compiled in {folder}")
