"""Models on the Hugging Face hub, with the data that they keep beside them."""

from __future__ import annotations

import mmap
from pathlib import Path, PurePosixPath

from ulna.errors import InputError, ModelError


def download(address: str) -> Path:
    """The local copy of `hf://owner/repo/file`, in which `repo` may end in `@revision`."""
    parts = address.removeprefix("hf:").lstrip("/").split("/", 2)
    if len(parts) != 3 or not all(parts):
        raise InputError(f"expected hf://owner/repo/file, but got {address!r}")
    try:
        import huggingface_hub as hub
    except ImportError:
        raise InputError("hf:// paths need the extra `hub`: pip install huggingface_hub") from None
    repository, _, revision = "/".join(parts[:2]).partition("@")

    def fetch(file: str, folder: Path | None = None) -> Path:
        try:
            return Path(
                hub.hf_hub_download(repository, file, revision=revision or None, local_dir=folder)
            )
        except Exception as error:
            raise InputError(f"cannot download {file!r} for {address!r}: {error}") from None

    path = fetch(parts[2])
    if not (beside := _external_files(path)):
        return path
    # The hub's own cache is made of links that lead out of the folder, which external data may not.
    folder = hub.cached_assets_path("ulna", repository, revision or "main")
    for name in map(PurePosixPath, beside):
        if name.is_absolute() or ".." in name.parts:
            raise ModelError(f"the external data {str(name)!r} is outside the model's folder")
        fetch(str(PurePosixPath(parts[2]).parent / name), folder)
    return fetch(parts[2], folder)


def _external_files(path: Path) -> list[str]:
    if not path.stat().st_size:
        return []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        # A file that lacks this key has none, and need not be parsed.
        if data.find(b"location") < 0:
            return []
    from ulna.formats import onnx

    content = path.read_bytes()
    return onnx.external_files(content) if onnx.recognizes(content) else []
