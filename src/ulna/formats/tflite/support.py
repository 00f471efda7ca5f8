"""Finds all of a file's unsupported operators before conversion starts."""

from __future__ import annotations

from collections.abc import Iterator

from ulna.errors import UnsupportedError
from ulna.formats.tflite import schema
from ulna.formats.tflite.file import NOT_NUMERIC, File
from ulna.formats.tflite.operators import converter_for
from ulna.formats.tflite.options import StablehloReduceWindowOptions, StablehloScatterOptions
from ulna.formats.tflite.subgraphs import layer_of
from ulna.limits import LAYERS, NESTING, OPERANDS

_ACCELERATORS = {"edgetpu-custom-op": "a Coral Edge TPU", "ethos-u": "an Arm Ethos-U NPU"}


def check_support(file: File, first: int) -> None:
    """Raise one error that lists every unsupported operator that subgraph `first` can reach."""
    unsupported: dict[str, list[str]] = {}
    sizes: dict[int, int] = {}

    def visit(subgraph: int, depth: int) -> int:
        """How many layers the subgraph has once every nested subgraph is inlined."""
        NESTING.check(depth, "subgraphs call each other to")
        if subgraph not in sizes:
            operators = file.subgraph(subgraph).operators
            LAYERS.check(total := len(operators), "the model has")
            for position, operator in enumerate(operators):
                OPERANDS.check(max(len(operator.inputs), len(operator.outputs)), "a layer has")
                total += sum(visit(called, depth + 1) for called in _called_subgraphs(operator))
                if reason := _unsupported_reason(file, subgraph, operator):
                    layer = layer_of(file, subgraph, position, operator)
                    unsupported.setdefault(reason, []).append(repr(layer.name))
            sizes[subgraph] = total
        return sizes[subgraph]

    LAYERS.check(visit(first, 0), "the model has")
    if unsupported:
        lines = (f"  {reason}: {', '.join(layers)}" for reason, layers in unsupported.items())
        raise UnsupportedError("\n".join(["the model has unsupported operators:", *lines]))


def _called_subgraphs(operator: schema.Operator) -> Iterator[int]:
    options = operator.builtin_options or operator.builtin_options_2
    # These operators' bodies are only matched against known reductions, and never converted.
    if isinstance(options, StablehloReduceWindowOptions | StablehloScatterOptions):
        return
    for name in options.fields if options else ():
        if name.endswith("subgraph_index"):
            yield getattr(options, name)


def _unsupported_reason(file: File, subgraph: int, operator: schema.Operator) -> str | None:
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
