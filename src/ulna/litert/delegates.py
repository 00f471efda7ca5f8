"""Accepts Arm NN's delegate, and translates its options to Ulna's. No library is loaded."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ulna.backends.registry import DEFAULT_BACKENDS
from ulna.litert.errors import DelegateError
from ulna.tools.armnn.backends import choose_backends
from ulna.tools.error_mapping import reraise_as

_PRECISIONS = {"reduce-fp32-to-fp16": "float16", "reduce-fp32-to-bf16": "bfloat16"}
_log = logging.getLogger(__name__)


class Delegate:
    """`self.options` holds the delegate's options as keywords for `ulna.load`."""

    def __init__(
        self, library: str | os.PathLike[str], options: Mapping[str, Any] | None = None
    ) -> None:
        failed = f"Failed to load delegate from {library}\n"
        if "armnndelegate" not in Path(library).name.lower():
            raise DelegateError(f"{failed}Ulna has only Arm NN's, libarmnnDelegate.so")
        given = {str(name): str(value) for name, value in (options or {}).items()}
        self.options: dict[str, Any] = {}
        if "backends" in given:
            with reraise_as(DelegateError):
                chosen, warnings = choose_backends(given["backends"].replace(",", " ").split())
            for warning in warnings:
                _log.warning("%s", warning)
            # As in LiteRT, layers that the delegate declines fall back to the default kernels.
            self.options["backends"] = [*chosen, *DEFAULT_BACKENDS]
        if not (threads := given.get("number-of-threads", "0")).isdecimal():
            raise DelegateError(f"{failed}number-of-threads: expected a count, got {threads!r}")
        if int(threads):
            self.options["threads"] = int(threads)
        for name, precision in _PRECISIONS.items():
            if given.get(name, "").lower() in ("1", "true"):
                self.options["precision"] = precision


def load_delegate(
    library: str | os.PathLike[str], options: Mapping[str, Any] | None = None
) -> Delegate:
    return Delegate(library, options)
