"""Edited copies of an ONNX file. Few sessions need one, so `onnx` is imported only here."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, EncodeError  # type: ignore[import-untyped]

from ulna.errors import InputError
from ulna.files import replacing
from ulna.formats.onnx.messages import TensorProto
from ulna.formats.onnx.tensors import TensorStore, code_of
from ulna.ir.types import Array
from ulna.onnxruntime import errors
from ulna.onnxruntime.options import SessionOptions

# A protobuf message cannot reach 2 GiB.
_LARGEST_FILE = 2**31 - 1
_ALIGNMENT = 64


def without_inputs(content: bytes, names: Collection[str]) -> bytes:
    """The model with an empty optional in place of each of the optional inputs `names`."""
    model = onnx.load_from_string(content)
    for info in [info for info in model.graph.input if info.name in names]:
        type = info.type.optional_type.elem_type
        model.graph.node.insert(0, onnx.helper.make_node("Optional", [], [info.name], type=type))
        model.graph.input.remove(info)
    return bytes(model.SerializeToString())


def with_initializers(content: bytes, options: SessionOptions) -> bytes:
    """The model with the weights that `options` supply, in place of those in its files."""
    try:
        model = onnx.load_from_string(content)
    except DecodeError as error:
        raise errors.InvalidProtobuf.because(error) from None
    tensors = list(_tensors_in(model))
    if unknown := options.external_initializers.keys() - {tensor.name for tensor in tensors}:
        raise errors.Fail.because(f"the model has no initializers named {sorted(unknown)}")
    arrays = options.external_initializers | options.shared_initializers
    try:
        for tensor in tensors:
            if tensor.name in arrays:
                _replace_data(tensor, arrays[tensor.name])
            elif onnx.external_data_helper.uses_external_data(tensor):
                _embed_external_data(tensor, options.external_files)
        return bytes(model.SerializeToString())
    except (EncodeError, ValueError) as error:
        raise errors.Fail.because(f"cannot add the initializers to the model: {error}") from None


def _replace_data(tensor: onnx.TensorProto, array: Array) -> None:
    if (code_of(array.dtype), list(array.shape)) != (tensor.data_type, list(tensor.dims)):
        declared = f"{onnx.TensorProto.DataType.Name(tensor.data_type).lower()}{list(tensor.dims)}"
        raise errors.Fail.because(
            f"the initializer {tensor.name!r} is {declared}, "
            f"but the session's options give {array.dtype}{list(array.shape)}"
        )
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def _embed_external_data(tensor: onnx.TensorProto, files: Mapping[str, memoryview]) -> None:
    """Copy the tensor's data into it, if its external file is one of `files`."""
    info = onnx.external_data_helper.ExternalDataInfo(tensor)
    if info.location in files:
        tensor.raw_data = bytes(files[info.location][info.offset :][: info.length or None])
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def save_copy(
    content: bytes, path: Path | None, target: Path, data_name: str | None, smallest: int
) -> None:
    """Write the model at `path` to `target`, so that the copy needs none of the original's files.

    With a `data_name`, the tensors of `smallest` bytes or more go to that file beside `target`.
    Without one they go into `target` itself, or into `target.data` if they are too large for it.
    """
    model, store = onnx.load_from_string(content), TensorStore(path)
    tensors, size, sources = list(_tensors_in(model)), len(content), set()
    for tensor in filter(onnx.external_data_helper.uses_external_data, tensors):
        sources.add(onnx.external_data_helper.ExternalDataInfo(tensor).location)
        array = store.dense(TensorProto.parse(tensor.SerializeToString()))
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        size += array.nbytes
    data_name = data_name or (f"{target.name}.data" if size > _LARGEST_FILE else None)
    written = {target.resolve(), (target.parent / (data_name or target.name)).resolve()}
    if path and path.resolve() != target.resolve():
        needed = {path.resolve(), *((path.parent / name).resolve() for name in sources)}
        if lost := written & needed:
            raise InputError(f"saving {target} would overwrite {min(lost)}, which {path} needs")
    with replacing(target) as file:
        if data_name:
            _move_data(tensors, target.parent, data_name, smallest)
        file.write(model.SerializeToString())


def _move_data(tensors: list[onnx.TensorProto], folder: Path, name: str, smallest: int) -> None:
    with replacing(folder / name) as file:
        for tensor in tensors:
            if len(data := tensor.raw_data) >= max(smallest, 1):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                onnx.external_data_helper.set_external_data(tensor, name, file.tell(), len(data))
                file.write(data)
                tensor.ClearField("raw_data")


def _tensors_in(message: Any) -> Iterator[onnx.TensorProto]:
    """The tensors at any depth: initializers and attributes, in subgraphs and functions too."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, content in message.ListFields():
        if field.message_type:
            for inner in [content] if hasattr(content, "ListFields") else content:
                yield from _tensors_in(inner)
