"""One version of Ulna's source, and the cache of the listings that it generates."""

from __future__ import annotations

import gzip
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from io import BytesIO
from pathlib import Path

from devtools.codediff.cases import Case
from devtools.codediff.listing import digest

TOOL = Path(__file__).resolve().parent
ROOT = TOOL.parents[1]
_KEPT_VERSIONS = 20


class Version:
    """`name` is a commit, or a folder that holds `src/ulna`.

    The source is copied to `scratch`, so editing can go on meanwhile. Listings are cached by the
    contents of the source, so a working tree's still serve once it has been committed.
    """

    def __init__(self, name: str, scratch: Path, cache_folder: Path) -> None:
        self._source = scratch / "src"
        if (folder := Path(name, "src", "ulna")).is_dir():
            shutil.copytree(folder, self._source / "ulna")
        else:
            _extract(name, scratch)
        libraries = [sys.version, *map(version, ("numpy", "onnx", "ml_dtypes"))]
        key = [_folder_digest(self._source), _folder_digest(TOOL), *libraries]
        self._listings = cache_folder / digest(repr(key).encode())
        self._listings.mkdir(parents=True, exist_ok=True)
        self._listings.touch()

    def _path(self, case: Case) -> Path:
        model = case.model
        key = digest(repr((model.path and _file_digest(model.path), model.inputs)).encode())
        return self._listings / f"{case.name}.{key}.gz"

    def has(self, case: Case) -> bool:
        return self._path(case).exists()

    def listing(self, case: Case) -> str:
        return gzip.decompress(self._path(case).read_bytes()).decode()

    def record(self, machine: str, cases: Sequence[Case]) -> None:
        """Write the listings of cases that share a simulated machine, in a new process."""
        request = self._source, machine, [(case, self._path(case)) for case in cases]
        environment = {name: text for name, text in os.environ.items() if "ULNA_" not in name}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        environment |= {"PYTHONPATH": f"{self._source}{os.pathsep}{ROOT}"}
        # BLAS folds constants, and its sums could depend on the number of threads.
        environment |= {"OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-m", "devtools.codediff.recorder"]
        if subprocess.run(command, input=pickle.dumps(request), env=environment).returncode:
            unfinished = next((case.name for case in cases if not self.has(case)), "its exit")
            raise SystemExit(f"the recorder stopped at {unfinished}")


def prune(cache_folder: Path) -> None:
    """Delete the listings of all but the most recently used versions."""
    folders = (path for path in cache_folder.glob("[0-9a-f]" * 12) if path.is_dir())
    for folder in sorted(folders, key=lambda path: path.stat().st_mtime)[:-_KEPT_VERSIONS]:
        shutil.rmtree(folder, ignore_errors=True)


def _extract(commit: str, folder: Path) -> None:
    done = subprocess.run(["git", "archive", commit, "src/ulna"], cwd=ROOT, capture_output=True)
    if done.returncode:
        raise SystemExit(f"{commit!r} is neither a commit nor a folder that holds src/ulna")
    with tarfile.open(fileobj=BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")


@cache
def _file_digest(path: Path) -> str:
    return digest(path.read_bytes())


def _folder_digest(folder: Path) -> str:
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    contents = sorted((str(path.relative_to(folder)), _file_digest(path)) for path in files)
    return digest(repr(contents).encode())
