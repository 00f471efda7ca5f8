"""Write docs/operators.md from the code. Run it as `python -m docs.generate_operators`."""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import onnx

import ulna.ops
from ulna.formats.armnn.layers import LAYERS
from ulna.formats.onnx.operators import translations
from ulna.formats.onnx.operators.casts import PACKED_FORMATS
from ulna.formats.onnx.reader import NEWEST_OPSET
from ulna.formats.onnx.registry import CLASSICAL, MICROSOFT
from ulna.formats.pt2.operators import translations as aten_translations
from ulna.formats.tflite.builtin_codes import BUILTIN_NAMES
from ulna.formats.tflite.operators import BUILTINS, CUSTOM
from ulna.ir.nodes import Op
from ulna.ops.elementwise import BINARY, COMPARISONS, UNARY
from ulna.ops.host import HostOp

PAGE = Path(__file__).with_name("operators.md")

TEXT = """\
# Operators

This page is made from the code by `python -m docs.generate_operators`. A model with an operator
that is not listed for its format is refused when it is read, with the names of all such layers.

## TFLite

{tflite}

Custom operators: {custom}. `ulna.register_custom_operator` adds others.

Refused: {tflite_refused}, and Flex and the other StableHLO operators.

## ONNX

The default domain, from opset 7 to {opset}, each opset with its own meaning:

{onnx}

Refused: {onnx_refused}.

The `com.microsoft` domain:

{microsoft}

The `ai.onnx.ml` domain:

{classical}

| Operator | Limit |
|---|---|
| `AveragePool` | A dilated window that `ceil_mode` hangs over the padding is refused if it counts \
padding: ONNX and ONNX Runtime disagree on its divisor. |
| `BatchNormalization` | Training needs opset 14. |
| `DequantizePacked` | The formats are {gguf}. |
| Random operators | The numbers are Ulna's own. A `seed` fixes the sequence of runs, and \
`reset()` starts it again. |
| `Attention` of `com.microsoft` | No `do_rotary`, and no mask with four axes. |
| `ai.onnx.ml` | [Strings](onnx.md) work in the main graph only. `ZipMap` must give an output, \
and `DictVectorizer` must read an input. |
| `TreeEnsemble` | `post_transform` 1 and 2 are refused: ONNX and ONNX Runtime disagree on which \
is the softmax. |
| `MoE`, `QMoE` | Two projections, of floats or integers. No sparse mixer. |

## PyTorch

ATen operators, each in the overloads that exporters write. An in-place form such as `relu_` is read
as its functional one. [PyTorch decomposes](from-pytorch.md#operators) most others into these.

{aten}

## TOSA

Every operator of TOSA 1.0 but `CUSTOM`. See [TOSA](tosa.md).

## Arm NN

{armnn}

## Ulna's own

Every reader translates into these. A backend that runs the primitives runs everything. It may also
claim any other operator whole; one that it does not claim is decomposed. Each is a class in
`ulna.ops`, whose docstring is its specification.

### Primitives

{primitives}

| Operator | Functions |
|---|---|
| `Unary` | {unary} |
| `Binary` | {binary} |
| `Compare` | {comparisons} |

### Decomposed

{decomposed}

### Run by the host

{hosted}
"""


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *others = (f"| {' | '.join(row)} |" for row in (headings, *rows))
    return "\n".join([first, "|---" * len(headings) + "|", *others])


def family_of(thing: object) -> str:
    """The name of the file that defines a class or a function."""
    return getattr(thing, "func", thing).__module__.rpartition(".")[2].replace("_", " ")


def by_family(functions: Mapping[str, object]) -> str:
    families: dict[str, list[str]] = {}
    for name, function in sorted(functions.items()):
        families.setdefault(family_of(function), []).append(name)
    return table(("Family", "Operators"), ((f, listed(families[f])) for f in sorted(families)))


def aten_stem(name: str) -> str:
    """An operator's name without its overload."""
    has_prefix = name.startswith(("operator.", "math.", "torch.", "prims.", "higher_order."))
    return name if has_prefix else name.partition(".")[0]


def own_operators() -> Iterator[type[Op]]:
    """Those that can be applied: not the classes that only gather what others share."""
    for found in pkgutil.iter_modules(ulna.ops.__path__, "ulna.ops."):
        for name, kind in vars(importlib.import_module(found.name)).items():
            is_own = isinstance(kind, type) and kind.__module__ == found.name
            is_listed = is_own and name == kind.__name__ and name[0] != "_"
            if is_listed and issubclass(kind, Op) and role_of(kind):
                yield kind


def role_of(kind: type[Op]) -> str | None:
    if issubclass(kind, HostOp):
        return None if kind.run is HostOp.run else "hosted"
    if kind.evaluate is not Op.evaluate:
        return "primitives"
    return None if kind.decompose is Op.decompose else "decomposed"


def own_table(role: str) -> str:
    rows = (
        (family_of(kind), f"`{kind.__name__}`", ", ".join(f.name for f in dataclasses.fields(kind)))
        for kind in own_operators()
        if role_of(kind) == role
    )
    return table(("Family", "Operator", "Parameters"), rows)


def page() -> str:
    standard, microsoft, classical = (
        {name: function for (domain, name), function in translations().items() if domain == wanted}
        for wanted in ("", MICROSOFT, CLASSICAL)
    )
    schemas = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    unread = set(BUILTIN_NAMES) - {*BUILTINS, "CUSTOM"}
    return TEXT.format(
        tflite=by_family({name: converter.function for name, converter in BUILTINS.items()}),
        custom=listed(sorted(CUSTOM)),
        tflite_refused=listed(sorted(name for name in unread if "STABLEHLO" not in name)),
        opset=NEWEST_OPSET,
        onnx=by_family(standard),
        onnx_refused=listed(sorted(schemas - set(standard))),
        microsoft=listed(sorted(microsoft)),
        classical=listed(sorted(classical)),
        gguf=listed(PACKED_FORMATS),
        aten=by_family(
            {aten_stem(name): each.function for name, each in aten_translations().items()}
        ),
        armnn=listed(sorted(LAYERS)),
        unary=listed(sorted(UNARY)),
        binary=listed(sorted(BINARY)),
        comparisons=listed(sorted(COMPARISONS)),
        **{role: own_table(role) for role in ("primitives", "decomposed", "hosted")},
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
