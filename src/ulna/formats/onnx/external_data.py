"""Where a model's external data may be. A model must not be able to read any file it names."""

from __future__ import annotations

from pathlib import Path

from ulna.ir.conditions import require


def external_path(model: Path, location: str) -> Path:
    """The file that `location` names from the folder of `model`, with all links followed."""
    path = model.parent / location
    outside = f"the external data {location!r} is outside the model's folder"
    # On Windows, merely resolving a network path would send the user's credentials to its host.
    require(path.drive.lower() in ("", model.absolute().drive.lower()), outside)
    path = path.resolve()
    require(any(map(path.is_relative_to, _allowed_folders(model))), outside)
    require(path.is_file(), f"the external data {location!r} is not beside the model")
    return path


def _allowed_folders(model: Path) -> list[Path]:
    """The model's folder and, if the model is a link, the folder of the file that it leads to.

    In the Hugging Face cache, `CACHE/REPOSITORY/snapshots/...` links to `CACHE/REPOSITORY/blobs`.
    Large files there link on to a store that all repositories share, `CACHE/blobs`, so the model
    and its data may end in either. Both are allowed for a model that links into such a cache.
    """
    folder = model.parent.resolve()
    folders = [folder, model.resolve().parent]
    if model.is_symlink():
        blobs = (folder / model.readlink()).parent.resolve()
        if blobs.name == "blobs" and folder.is_relative_to(blobs.parent / "snapshots"):
            folders += [blobs, blobs.parent.parent / "blobs"]
    return folders
