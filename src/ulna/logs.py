"""Loggers for the modules that a cached load imports, since `logging` takes milliseconds to."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from logging import Logger


def log(module: str) -> Logger:
    import logging

    return logging.getLogger(module)
