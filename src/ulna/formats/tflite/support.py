"""Finding all that a file needs and Ulna lacks, before any of it is converted."""

from __future__ import annotations

from collections.abc import Iterator

from ulna.errors import UnsupportedError
from ulna.formats.tflite import schema
from ulna.formats.tflite.file import NOT_NUMERIC, File
from ulna.formats.tflite.operators import converter_for
from ulna.formats.tflite.subgraphs import layer_of

_ACCELERATORS = {"edgetpu-custom-op": "a Coral Edge TPU", "ethos-u": "an Arm Ethos-U NPU"}


def check_support(file: File, first: int) -> None:
    """Raise one error for every unsupported operator that subgraph `first` can reach."""
    refused: dict[str, list[str]] = {}
    reached = [first]
    for subgraph in reached:
        for position, operator in enumerate(file.subgraph(subgraph).operators):
            reached += set(_called_subgraphs(operator)).difference(reached)
            if reason := _refusal(file, subgraph, operator):
                layer = layer_of(file, subgraph, position, operator)
                refused.setdefault(reason, []).append(repr(layer.name))
    if refused:
        lines = (f"  {reason}: {', '.join(layers)}" for reason, layers in refused.items())
        raise UnsupportedError("\n".join(["the model has unsupported operators:", *lines]))


def _called_subgraphs(operator: schema.Operator) -> Iterator[int]:
    options = operator.builtin_options or operator.builtin_options_2
    for name in options.fields if options else ():
        if name.endswith("subgraph_index"):
            yield getattr(options, name)


def _refusal(file: File, subgraph: int, operator: schema.Operator) -> str | None:
    name, is_custom = file.operator_name(operator)
    if converter_for(name, is_custom):
        operands = (file.tensor(subgraph, n) for n in operator.inputs + operator.outputs if n != -1)
        types = [tensor.table.type for tensor in operands if tensor.table.type in NOT_NUMERIC]
        return f"{name} on {types[0]} tensors" if types else None
    if name in _ACCELERATORS:
        raise UnsupportedError(
            f"the model is compiled for {_ACCELERATORS[name]} (operator {name!r}), and runs only "
            "there; use the .tflite file that it was compiled from"
        )
    if not is_custom:
        return name
    if name.startswith("Flex"):
        return f"{name} (a TensorFlow operator)"
    return f"{name} (a custom operator; see ulna.register_custom_operator)"
