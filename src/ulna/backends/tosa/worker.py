"""Running Arm's reference model in a child process, because an invalid graph can crash it."""

from __future__ import annotations

import os
import pickle
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from ulna.errors import InputError, UnsupportedError

_INSTALL = (
    "Its versions of NumPy and ml_dtypes clash with ONNX's, so give it an environment of its own: "
    "`python -m venv tosa-env && tosa-env/bin/pip install tosa-tools`, and then set "
    'ULNA_TOSA_PYTHON=tosa-env/bin/python or backend_options={"tosa": {"python": ...}}'
)


def _stop(process: subprocess.Popen[bytes], log: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        process.communicate()
    log.close()


class Worker:
    """The child process. It starts on first use and after a crash or fork, and runs are serial."""

    def __init__(self, python: str, threads: int = 1) -> None:
        self._python, self._threads = python, threads
        self._lock = threading.Lock()
        self._owner: int | None = None

    def start(self) -> None:
        with self._lock:
            self._start()

    def run(self, file: bytes, inputs: Sequence[bytes]) -> list[bytes]:
        """The bytes of the file's outputs."""
        with self._lock:
            self._start()
            outputs, status = self._exchange((file, list(inputs)))
            if status == "TOSA_UNPREDICTABLE":
                raise InputError(
                    "TOSA's reference model finds the result unpredictable for these inputs, "
                    f"as when an index or a shift is out of range. {self._log_text()}"
                )
            if status != "TOSA_VALID":
                raise UnsupportedError(
                    f"TOSA's reference model refused the graph: {status}. {self._log_text()}"
                )
        return list(outputs)

    def close(self) -> None:
        if self._owner is not None:
            self._owner = None
            self._finish()

    def _start(self) -> None:
        if self._owner == os.getpid():
            return
        command = [self._python, "-P", str(Path(__file__).with_name("serve.py"))]
        # Without TOSA_MODEL_NO_BACKTRACE, an invalid graph starts a debugger.
        settings = {"TOSA_MODEL_NO_BACKTRACE": "1", "OMP_NUM_THREADS": str(self._threads)}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**os.environ, **settings},
            )
        except OSError as error:
            self._log.close()
            missing = str(error)
        else:
            self._owner = os.getpid()
            self._finish = weakref.finalize(self, _stop, self.process, self._log, self._owner)
            missing = self._exchange(None)
        if missing:
            self.close()
            raise UnsupportedError(
                f"the tosa backend needs Arm's package tosa-tools, which {self._python} cannot "
                f"load ({missing}). {_INSTALL}"
            )

    def _exchange(self, request: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        try:
            if request:
                self._log.seek(0)
                self._log.truncate()
                pickle.dump(request, self.process.stdin)
                self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            words = self._log_text()
            self.close()
            raise UnsupportedError(
                f"the process of TOSA's reference model crashed (status {self.process.returncode})"
                f". {words}"
            ) from None
        except BaseException:
            # After an interrupt, stop the worker, or the next request would get this one's reply.
            self.close()
            raise

    def _log_text(self) -> str:
        self._log.seek(0)
        lines = self._log.read(1000).decode(errors="replace").splitlines()
        # The reference model warns about the version of every TOSA 1.0 file.
        return "\n".join(line for line in lines if not line.startswith("WARNING: ")).strip()
