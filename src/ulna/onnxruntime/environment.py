"""ONNX Runtime's module-level functions."""

import logging

CPU_PROVIDER = "CPUExecutionProvider"
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
_seed: int | None = None


def get_version_string() -> str:
    """The release of ONNX Runtime whose API the front implements."""
    return "1.32.0"


def get_build_info() -> str:
    return "Ulna, with ONNX Runtime's interface"


def get_device() -> str:
    return "CPU"


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def has_collective_ops() -> bool:
    return False


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the logger `ulna`."""
    logging.getLogger("ulna").setLevel(_LEVELS[min(max(severity, 0), len(_LEVELS) - 1)])


def set_seed(seed: int) -> None:
    """Make the random operators of sessions that are created from now on repeatable."""
    global _seed
    _seed = seed


def random_seed() -> int | None:
    return _seed


def _without_effect(*arguments: object, **keywords: object) -> None:
    """Accepts a setting that has no counterpart in Ulna."""


get_all_providers = get_available_providers
disable_telemetry_events = enable_telemetry_events = preload_dlls = _without_effect
set_default_logger_verbosity = set_global_thread_pool_sizes = _without_effect
create_and_register_allocator = create_and_register_allocator_v2 = _without_effect
