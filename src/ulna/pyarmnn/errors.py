"""The exception that this front raises wherever PyArmNN raises `RuntimeError`."""

from ulna.errors import UlnaError


class ArmNNError(UlnaError, RuntimeError):
    """Both an `UlnaError` and a `RuntimeError`, so programs for either library can catch it."""
