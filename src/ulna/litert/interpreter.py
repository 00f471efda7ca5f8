"""`Interpreter` and its signature runners."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from ulna.formats import tflite
from ulna.formats.tflite.file import File
from ulna.ir.types import Array
from ulna.litert import subgraph
from ulna.litert.delegates import Delegate, load_delegate
from ulna.litert.details import operator_details, signature_tensors
from ulna.litert.errors import ArgumentError
from ulna.litert.subgraph import ResourceVariables, SubgraphRunner
from ulna.pickling import expect_first_release
from ulna.runtime.model import Model
from ulna.tools.error_mapping import reraise_as

__all__ = [
    "Delegate",
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "SignatureRunner",
    "load_delegate",
]

expect_first_release(subgraph, "Resources")


class OpResolverType(enum.Enum):
    """`BUILTIN_REF` gives the bits of LiteRT's reference kernels. The rest mean the default."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


class Interpreter:
    """The model is compiled by `allocate_tensors`, when its shapes are known."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Delegate] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        *other_experimental: bool,
        **named_experimental: bool,
    ) -> None:
        if unknown := [name for name in named_experimental if not name.startswith("experimental")]:
            raise TypeError(f"Interpreter got the unexpected keyword arguments {unknown}")
        self._options = _options(
            num_threads, experimental_op_resolver_type, experimental_delegates or ()
        )
        self._preserve_all, self._resources = experimental_preserve_all_tensors, ResourceVariables()
        self.experimental_compress_quantization_zero_points = (
            experimental_compress_quantization_zero_points
        )
        self._subgraphs: dict[int, SubgraphRunner] = {}
        with reraise_as(ArgumentError):
            self._file = File(_content(model_path, model_content))
        self._signatures = {each.signature_key: each for each in self._file.model.signature_defs}
        self._main = self._subgraph(0)

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, for an interpreter whose tensors are not allocated yet."""
        if any(runner.allocation for runner in self._subgraphs.values()):
            raise TypeError("an Interpreter can be pickled only before allocate_tensors")
        shapes = {x["index"]: x["shape"].tolist() for x in self.get_input_details()}
        stored = {"file": self._file.data, "options": self._options, "shapes": shapes}
        return stored | {"preserve_all": self._preserve_all}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if "_file" in stored:  # Ulna 0.1.0 stored the attributes.
            stored = {
                "file": stored["_file"].data,
                "options": stored["_options"],
                "shapes": stored["_main"]._shapes,
                "preserve_all": stored["_keeps_all"],
            }
        preserve_all = stored["preserve_all"]
        Interpreter.__init__(
            self, None, stored["file"], None, None, OpResolverType.AUTO, preserve_all
        )
        self._options.update(stored["options"])
        for index, shape in stored["shapes"].items():
            self.resize_tensor_input(index, shape)

    def _subgraph(self, index: int) -> SubgraphRunner:
        if index not in self._subgraphs:
            if index and not 0 < index < self.num_subgraphs():
                count = self.num_subgraphs()
                raise ArgumentError(f"subgraph_index {index} is out of range: there are {count}")
            with reraise_as(ArgumentError):
                self._subgraphs[index] = SubgraphRunner(
                    self._file,
                    index,
                    self._options,
                    self._resources,
                    self._preserve_all,
                    self.experimental_compress_quantization_zero_points,
                )
        return self._subgraphs[index]

    @property
    def ulna_model(self) -> Model:
        """The `Model` for the current input shapes, for example to read its `placement`."""
        return self._main.allocate().model

    def allocate_tensors(self) -> None:
        self._main.allocate()

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        self._main.resize(input_index, tuple(map(int, tensor_size)), strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        target = self._main.arrays.get(tensor_index)
        if (
            target is not None
            and type(value) is ndarray
            and value.dtype == target.dtype
            and value.shape == target.shape
        ):
            target[...] = value
        else:
            self._main.write(tensor_index, value)

    def invoke(self) -> None:
        self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        """A copy of the tensor's contents."""
        subgraph = self._subgraph(subgraph_index) if subgraph_index else self._main
        array = subgraph.arrays.get(tensor_index)
        return subgraph.read(tensor_index) if array is None else array.copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives a view of an input or an output, and a copy of any other tensor."""
        return lambda: self._main.read(tensor_index).view()

    def reset_all_variables(self) -> None:
        self._main.reset_variables()

    def get_input_details(self) -> list[dict[str, Any]]:
        return list(map(self._main.details, self._main.inputs))

    def get_output_details(self) -> list[dict[str, Any]]:
        return list(map(self._main.details, self._main.outputs))

    def get_tensor_details(self, subgraph_index: int = 0) -> list[dict[str, Any]]:
        return self._subgraph(subgraph_index).all_details()

    def num_subgraphs(self) -> int:
        return len(self._file.model.subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {side: list(indices) for side, indices in tensors.items()}
            for key, tensors in self._get_full_signature_list().items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        keys = list(self._signatures)
        only = keys[0] if len(keys) == 1 else None
        return SignatureRunner(self, only if signature_key is None else signature_key)

    # LiteRT marks these as private, but programs call them.

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {key: signature_tensors(self._signatures[key]) for key in sorted(self._signatures)}

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> dict[str, Any]:
        return self._subgraph(subgraph_index).details(int(tensor_index))

    def _get_op_details(self, op_index: int) -> dict[str, Any]:
        if not 0 <= op_index < (count := len(self._file.subgraph(0).operators)):
            raise ArgumentError(f"Invalid node index {op_index}: there are {count}")
        return operator_details(self._file, int(op_index))

    def _get_ops_details(self) -> list[dict[str, Any]]:
        return list(map(self._get_op_details, range(len(self._file.subgraph(0).operators))))


class InterpreterWithCustomOps(Interpreter):
    """An `Interpreter`. The registerers add native kernels to LiteRT, so Ulna does not call them.

    Ulna's own custom operators, and those of `ulna.register_custom_operator`, are always there.
    """

    def __init__(
        self, custom_op_registerers: Sequence[object] | None = None, **keywords: Any
    ) -> None:
        super().__init__(**keywords)


class SignatureRunner:
    def __init__(self, interpreter: Interpreter, signature_key: str | None) -> None:
        signatures = interpreter._signatures
        if signature_key is None or signature_key not in signatures:
            expected = f"expected one of {list(signatures)}"
            raise ArgumentError(f"Invalid signature_key: {expected}, but got {signature_key!r}")
        signature = signatures[signature_key]
        indices = signature_tensors(signature)
        self._subgraph = interpreter._subgraph(signature.subgraph_index)
        self._inputs, self._outputs = indices["inputs"], indices["outputs"]

    def __call__(self, /, **arrays: Any) -> dict[str, Array]:
        subgraph, inputs = self._subgraph, self._inputs
        if arrays.keys() != inputs.keys():
            raise ArgumentError(f"expected the inputs {list(inputs)}, but got {list(arrays)}")
        for name, array in arrays.items():
            subgraph.resize(inputs[name], tuple(np.shape(array)))
        subgraph.allocate()
        for name, array in arrays.items():
            subgraph.write(inputs[name], array)
        subgraph.invoke()
        return {name: subgraph.read(index).copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, dict[str, Any]]:
        return {name: self._subgraph.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, dict[str, Any]]:
        return {name: self._subgraph.details(index) for name, index in self._outputs.items()}


def _content(path: str | os.PathLike[str] | None, content: bytes | None) -> bytes:
    if bool(path) == bool(content):
        raise ArgumentError("expected one of `model_path` and `model_content`")
    try:
        data = Path(path).read_bytes() if path else bytes(content or b"")
    except OSError as error:
        raise ArgumentError(f"Could not open '{path}': {error.strerror}") from None
    if not tflite.recognizes(data):
        raise ArgumentError(f"Model provided has identifier {data[4:8]!r}, should be 'TFL3'")
    return data


def _options(
    threads: int | None, resolver: OpResolverType, delegates: Sequence[Delegate]
) -> dict[str, Any]:
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise ArgumentError(f"num_threads: expected a whole number from 1 up, but got {threads!r}")
    if not isinstance(resolver, OpResolverType):
        raise ArgumentError(f"expected an OpResolverType, but got {resolver!r}")
    rounding = "reference" if resolver is OpResolverType.BUILTIN_REF else None
    options = {"threads": threads, "rounding": rounding}
    # Where delegates disagree, the first one's options win.
    for delegate in reversed(delegates):
        if not isinstance(delegate, Delegate):
            raise ArgumentError(f"expected a delegate from load_delegate, but got {delegate!r}")
        options |= delegate.options
    return options
