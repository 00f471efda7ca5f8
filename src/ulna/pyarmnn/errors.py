"""PyArmNN raises `RuntimeError` for all that Arm NN refuses."""

from ulna.errors import UlnaError


class ArmNNError(UlnaError, RuntimeError):
    """Programs written for either library can catch it."""
