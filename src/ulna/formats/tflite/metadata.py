"""Labels and input normalization, from the metadata that a file may carry."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

from ulna.errors import ModelError
from ulna.flatbuffers import Children, Int, Numbers, Table, Text, Union, Unused, decode
from ulna.formats.tflite.file import File

_LABEL_FILES = (2, 3)  # Labels of an axis, and labels of a tensor's values.
_LARGEST_LABEL_FILE = 1 << 24


class AssociatedFile(Table):
    name = Text()
    description = Unused()
    type = Int("b")


class NormalizationOptions(Table):
    mean = Numbers("f")
    std = Numbers("f")


class ProcessUnit(Table):
    options = Union([NormalizationOptions])


class TensorMetadata(Table):
    before_process_units = Unused(4)
    process_units = Children(ProcessUnit)
    stats = Unused()
    associated_files = Children(AssociatedFile)


class SubGraphMetadata(Table):
    name_and_description = Unused(2)
    input_tensor_metadata = Children(TensorMetadata)
    output_tensor_metadata = Children(TensorMetadata)


class ModelMetadata(Table):
    before_subgraph_metadata = Unused(3)
    subgraph_metadata = Children(SubGraphMetadata)


def read_metadata(file: File, inputs: Sequence[str]) -> dict[str, Any]:
    """The entries "labels" and "normalization", where the first subgraph has them."""
    entries = [entry for entry in file.model.metadata if entry.name == "TFLITE_METADATA"]
    if not entries:
        return {}
    found: dict[str, Any] = {}
    root = decode(ModelMetadata, file.buffer(entries[0].buffer).tobytes())
    for subgraph in root.subgraph_metadata[:1]:
        found["normalization"] = {
            name: (unit.options.mean, unit.options.std)
            for name, tensor in zip(inputs, subgraph.input_tensor_metadata, strict=False)
            for unit in tensor.process_units
            if isinstance(unit.options, NormalizationOptions)
        }
        files = [f for tensor in subgraph.output_tensor_metadata for f in tensor.associated_files]
        found["labels"] = _labels(file.data, [f.name for f in files if f.type in _LABEL_FILES])
    return {key: value for key, value in found.items() if value}


def _labels(data: bytes, names: Sequence[str]) -> list[str]:
    """The lines of the file `names[0]`, from the ZIP archive that may be appended to the model."""
    if not names:
        return []
    import zipfile
    import zlib

    stream = io.BytesIO(data)
    try:
        if not zipfile.is_zipfile(stream):
            return []
        with zipfile.ZipFile(stream) as archive:
            if names[0] not in archive.namelist():
                return []
            if archive.getinfo(names[0]).file_size > _LARGEST_LABEL_FILE:
                raise ModelError(f"the label file may have at most {_LARGEST_LABEL_FILE} bytes")
            return str(archive.read(names[0]), "utf-8", "replace").splitlines()
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise ModelError(f"the label file {names[0]!r} is damaged: {error}") from error
