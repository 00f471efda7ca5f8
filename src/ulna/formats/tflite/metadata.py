"""Labels and input normalization, in the metadata that a file may carry."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

from ulna.errors import ModelError
from ulna.flatbuffers import Children, Int, Numbers, Table, Text, Union, Unused, decode, encode
from ulna.formats.tflite.file import File
from ulna.ir.graph import Graph

ENTRY_NAME = "TFLITE_METADATA"
_LABEL_FILES = _AXIS_LABELS, _VALUE_LABELS = 2, 3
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
    entries = [entry for entry in file.model.metadata if entry.name == ENTRY_NAME]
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


def write_metadata(graph: Graph) -> tuple[bytes, bytes] | None:
    """The metadata's buffer and the archive that ends the file, or None if neither is needed."""
    labels, normalization = graph.metadata.get("labels"), graph.metadata.get("normalization", {})
    if not (labels or normalization):
        return None
    inputs = [TensorMetadata() for _ in graph.inputs]
    for tensor, name in zip(inputs, graph.inputs, strict=True):
        if name in normalization:
            mean, std = normalization[name]
            tensor.process_units = (ProcessUnit(options=NormalizationOptions(mean=mean, std=std)),)
    outputs, archive = [TensorMetadata() for _ in graph.outputs], io.BytesIO()
    if labels and outputs:
        import zipfile

        scores = [n for n, y in enumerate(graph.outputs.values()) if y.shape[-1:] == (len(labels),)]
        file = AssociatedFile(name="labels.txt", type=_AXIS_LABELS if scores else _VALUE_LABELS)
        outputs[min(scores, default=0)].associated_files = (file,)
        with zipfile.ZipFile(archive, "w") as packed:
            packed.writestr(zipfile.ZipInfo(file.name), "".join(f"{label}\n" for label in labels))
    subgraph = SubGraphMetadata(input_tensor_metadata=inputs, output_tensor_metadata=outputs)
    return encode(ModelMetadata(subgraph_metadata=[subgraph]), b"M001"), archive.getvalue()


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
