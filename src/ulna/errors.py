"""The errors that a user can cause."""


class UlnaError(Exception):
    """Base of every error that a user can cause."""


class ModelError(UlnaError):
    """A model is damaged, or breaks an operator's rules."""


class UnsupportedError(UlnaError):
    """A model is valid, but asks for something that Ulna or a backend cannot do."""


class InputError(UlnaError):
    """An array or an option is not what was expected."""


class UndecidedError(UnsupportedError):
    """The graph's structure depends on a size or a value that only a run will tell."""
