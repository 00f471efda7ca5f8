"""Weights that a program gives in its `SessionOptions`, in place of those in the model's files."""

from __future__ import annotations

import io
import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import external_data_helper, numpy_helper

from ulna.formats.onnx.tensors import code_of
from ulna.ir.types import Array
from ulna.onnxruntime import errors
from ulna.onnxruntime.options import SessionOptions


def with_initializers(source: str | bytes | os.PathLike[str], options: SessionOptions) -> bytes:
    """The model in `source` with all its weights inside it, and those in `options` substituted."""
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        model = onnx.load(file, "protobuf", load_external_data=False)
        _substitute(model.graph, options)
        if not isinstance(source, bytes):
            onnx.load_external_data_for_model(model, str(Path(source).parent))
        return bytes(model.SerializeToString())
    except FileNotFoundError as error:
        raise errors.NoSuchFile.because(error) from None
    except DecodeError as error:
        raise errors.InvalidProtobuf.because(error) from None
    except (OSError, ValueError, EncodeError, onnx.checker.ValidationError) as error:
        raise errors.Fail.because(error) from None


def _substitute(graph: onnx.GraphProto, options: SessionOptions) -> None:
    initializers = _initializers(graph)
    if unknown := options.external_initializers.keys() - {tensor.name for tensor in initializers}:
        raise errors.Fail.because(f"the model has no initializers named {sorted(unknown)}")
    arrays = options.external_initializers | options.shared_initializers
    for tensor in initializers:
        if tensor.name in arrays:
            _replace(tensor, arrays[tensor.name])
        elif external_data_helper.uses_external_data(tensor):
            info = external_data_helper.ExternalDataInfo(tensor)
            if info.location in options.external_files:
                content = options.external_files[info.location]
                tensor.raw_data = bytes(content[info.offset :][: info.length])
                tensor.data_location = onnx.TensorProto.DEFAULT
                del tensor.external_data[:]


def _initializers(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """The initializers of `graph` and of its subgraphs."""
    subgraphs = [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
    return [*graph.initializer, *(tensor for each in subgraphs for tensor in _initializers(each))]


def _replace(tensor: onnx.TensorProto, array: Array) -> None:
    if (code_of(array.dtype), list(array.shape)) != (tensor.data_type, list(tensor.dims)):
        declared = f"{onnx.TensorProto.DataType.Name(tensor.data_type).lower()}{list(tensor.dims)}"
        raise errors.Fail.because(
            f"the initializer {tensor.name!r} is {declared}, "
            f"but the session's options give {array.dtype}{list(array.shape)}"
        )
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
