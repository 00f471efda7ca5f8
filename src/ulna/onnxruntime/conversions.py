"""Between the Python values of `InferenceSession.run` and the numeric tensors of a model.

The reader gives a model integer ids for strings, matrices for maps, and several tensors for a
sequence. `ulna.formats.onnx.strings` and `ulna.formats.onnx.containers` describe those forms.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any

import numpy as np

from ulna.formats.onnx.naming import member_name, packed_names, packed_shapes, unpacked_shapes
from ulna.ir.types import INT64, Array, DType
from ulna.onnxruntime import errors
from ulna.onnxruntime.metadata import NodeArg, type_name
from ulna.onnxruntime.values import OrtValue
from ulna.runtime.model import Model


class Converter:
    """Converts for one model.

    A run's inputs may have strings that the model's vocabulary lacks. Those get the next free ids,
    in a dict `unseen` that lasts for the run, so that they can be compared and given back.
    """

    def __init__(self, model: Model) -> None:
        metadata = model.metadata
        self._dtypes = {x.name: x.dtype for x in model.inputs} | metadata["optional_inputs"]
        self._ids = {string: n for n, string in enumerate(metadata["strings"])}
        self._strings = np.array(metadata["strings"], object)
        self._holding_strings = set(metadata["string_tensors"])
        self._map_keys = metadata["map_keys"]
        self._output_types = metadata["output_types"]
        special = self._holding_strings | self._map_keys.keys()
        inputs, outputs = metadata["input_types"].keys(), self._output_types.keys()
        sequences = [name for name in inputs if packed_names(name)[1] in self._dtypes]
        self.has_plain_inputs = not sequences and special.isdisjoint(inputs)
        self.has_plain_outputs = outputs <= {x.name for x in model.outputs} - special

    def tensors_for(self, arg: NodeArg, value: Any, unseen: dict[str, int]) -> dict[str, Array]:
        """The model's inputs, by name, that stand for the input `arg`."""
        if arg.name in self._map_keys:
            return {arg.name: self._row(arg, value)}
        if not arg.is_sequence:
            array = self._array(arg, value, self._dtypes[arg.name], unseen)
            _check_shape(arg, array)
            return {arg.name: array}
        if isinstance(value, OrtValue):
            value = value._value
        if value is not None and not isinstance(value, list):
            raise errors.InvalidArgument.because(f"input with name: {arg.name!r} must be a list")
        elements, shapes = packed_names(arg.name)
        dtype = self._dtypes[elements]
        arrays = [self._array(arg, member, dtype, unseen) for member in value or ()]
        packed = packed_shapes(None if value is None else [array.shape for array in arrays])
        return {
            elements: np.concatenate([np.empty(0, dtype), *arrays], axis=None),
            shapes: np.array(packed, INT64),
        }

    def _array(self, arg: NodeArg, value: Any, dtype: DType, unseen: dict[str, int]) -> Array:
        """As in ONNX Runtime, a list is cast to the input's type, and an array must have it."""
        holds_strings = arg.name in self._holding_strings
        wanted = np.dtype(object) if holds_strings else dtype
        try:
            array = np.asarray(value, wanted if isinstance(value, list) else None)
        except (ValueError, TypeError, OverflowError) as error:
            raise errors.UsageError(
                f"Could not create a tensor for {arg.name!r}: {error}"
            ) from None
        is_text = array.dtype.kind in "OSTU"
        if is_text != holds_strings or not (is_text or array.dtype.name == dtype.name):
            actual = "tensor(string)" if is_text else type_name(array.dtype)
            raise errors.InvalidArgument.because(
                f"Unexpected input data type. Actual: ({actual}) , "
                f"expected: ({arg.type}) for input: {arg.name}"
            )
        if not is_text:
            return array
        texts = map(str, (np.char.decode(array) if array.dtype.kind == "S" else array).flat)
        ids = self._ids
        encoded = [
            ids[text] if text in ids else unseen.setdefault(text, len(ids) + len(unseen))
            for text in texts
        ]
        return np.array(encoded, INT64).reshape(array.shape)

    def _row(self, arg: NodeArg, value: Any) -> Array:
        """A dict as `DictVectorizer` converts it: absent keys give 0, and others are dropped."""
        keys = self._map_keys[arg.name]
        has_string_keys = isinstance(keys[0], str)
        if not isinstance(value, dict) or any(isinstance(k, str) != has_string_keys for k in value):
            raise errors.InvalidArgument.because(
                f"Unexpected input data type. expected: ({arg.type}) for input: {arg.name}"
            )
        row = [[value.get(key, 0) for key in keys]]
        return self._array(arg, row, self._dtypes[arg.name], {})

    def output(self, name: str, tensors: Mapping[str, Array], unseen: Mapping[str, int]) -> Any:
        """The output `name` of the file, from the `tensors` that the model gave."""
        if keys := self._map_keys.get(name):
            # ONNX Runtime's maps are sorted by key.
            order = sorted(range(len(keys)), key=keys.__getitem__)
            keys = sorted(keys)
            return [dict(zip(keys, row, strict=True)) for row in tensors[name][:, order].tolist()]
        members = [tensors[name]] if name in tensors else self._members(name, tensors)
        if members and name in self._holding_strings:
            strings = np.append(self._strings, np.array([*unseen], object))
            members = [strings[ids.ravel()].reshape(ids.shape) for ids in members]
        is_tensor = name in tensors or "seq(" not in (self._output_types[name] or "seq(")
        return members[0] if members and is_tensor else members

    def _members(self, name: str, tensors: Mapping[str, Array]) -> list[Array] | None:
        """The tensors of a sequence or an optional, or None if it is an empty optional."""
        elements, packed = packed_names(name)
        if packed not in tensors:
            names = (member_name(name, position) for position in count())
            found = takewhile(lambda n: n in tensors and n not in self._output_types, names)
            return [tensors[member] for member in found]
        if (shapes := unpacked_shapes(tensors[packed].tolist())) is None:
            return None
        parts = np.split(tensors[elements], np.cumsum([math.prod(x) for x in shapes], dtype=INT64))
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]


def _check_shape(arg: NodeArg, array: Array) -> None:
    if not arg.allows(array.shape):
        problem = "Got invalid dimensions" if array.ndim == len(arg.shape) else "Invalid rank"
        raise errors.InvalidArgument.because(
            f"{problem} for input: {arg.name} Got: {list(array.shape)} Expected: {arg.shape}"
        )
