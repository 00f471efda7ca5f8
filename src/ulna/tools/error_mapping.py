"""Converting Ulna's errors to the exception types that another engine's callers catch."""

from collections.abc import Iterator
from contextlib import contextmanager

from ulna.errors import UlnaError


@contextmanager
def reraise_as(kind: type[UlnaError]) -> Iterator[None]:
    try:
        yield
    except UlnaError as error:
        raise kind(str(error)) from None
