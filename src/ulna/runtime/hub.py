"""Downloading a model from the Hugging Face Hub, with its ONNX external data."""

from __future__ import annotations

import mmap
from pathlib import Path, PurePosixPath

from ulna.errors import InputError, ModelError


def download(address: str) -> Path:
    """The local copy of `hf://[datasets/|spaces/]owner/repo[@revision]/file`."""
    try:
        from huggingface_hub import hf_hub_download, parse_hf_uri
    except ImportError:
        raise InputError(
            "hf:// paths need the extra `hub`: pip install 'huggingface_hub>=1.16'"
        ) from None
    expected = f"expected hf://owner/repo/file, but got {address!r}"
    try:
        # `pathlib` turns the two slashes into one.
        uri = parse_hf_uri("hf://" + address.removeprefix("hf:").lstrip("/"))
    except ValueError as error:
        raise InputError(f"{expected}: {error}") from None
    if not uri.path_in_repo or not uri.is_repo:
        raise InputError(expected)

    def fetch(file: str) -> Path:
        try:
            return Path(hf_hub_download(uri.id, file, repo_type=uri.type, revision=uri.revision))
        except Exception as error:
            raise InputError(f"cannot download {file!r} for {address!r}: {error}") from None

    path = fetch(uri.path_in_repo)
    for name in map(PurePosixPath, _external_files(path)):
        if name.is_absolute() or ".." in name.parts:
            raise ModelError(f"the external data {str(name)!r} is outside the model's folder")
        fetch(str(PurePosixPath(uri.path_in_repo).parent / name))
    return path


def _external_files(path: Path) -> list[str]:
    if not path.stat().st_size:
        return []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        # Every reference to external data has this key, so a file without it need not be parsed.
        if data.find(b"location") < 0:
            return []
    from ulna.formats import onnx

    content = path.read_bytes()
    return onnx.external_files(content) if onnx.recognizes(content) else []
