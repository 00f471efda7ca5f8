"""What is compared. A case is one model, compiled for one target with one set of options."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from devtools.codediff.graphs import GRAPHS

# Each target's simulated machine, and its instruction set; None stands for that machine's GPU.
TARGETS = {
    "sse2": ("intel", "generic"),
    **{isa: ("intel", isa) for isa in ("avx2", "avx2-vnni", "avx512", "avx512-vnni")},
    "amd-avx2": ("amd", "avx2"),
    "amd-avx512-vnni": ("amd", "avx512-vnni"),
    "armv8": ("arm", "generic"),
    **{isa: ("arm", isa) for isa in ("neon", "neon-dot", "neon-i8mm")},
    "gpu": ("intel", None),
    "gpu-software": ("amd", None),
    "gpu-small": ("arm", None),
}
# Only these are also compiled with other options than the defaults.
MAIN_TARGETS = ("amd-avx2", "avx512-vnni", "neon-i8mm", "gpu")


class Model(NamedTuple):
    """A catalog model, or with no `path` a built-in one. `inputs` are as a catalog lists them."""

    name: str
    path: Path | None
    inputs: Sequence[dict[str, Any]]
    is_quantized: bool

    def source(self) -> Path | bytes:
        return self.path or GRAPHS[self.name].serialized()

    def arrays(self) -> list[np.ndarray]:
        """Zeros, except where the catalog gives a number, which may decide the model's shape."""
        return [
            np.full(x["shape"], 0 if isinstance(x["fill"], str) else x["fill"], x["dtype"])
            for x in self.inputs
        ]


class Case(NamedTuple):
    name: str
    model: Model
    machine: str
    options: dict[str, Any]
    is_generic: bool


def built_in_models() -> Iterator[Model]:
    for name, graph in GRAPHS.items():
        inputs = [
            {
                "shape": [size.dim_value or graph.n for size in tensor.shape.dim],
                "dtype": tensor_dtype_to_np_dtype(tensor.elem_type).name,
                "fill": 0,
            }
            for tensor in (each.type.tensor_type for each in graph.parsed().graph.input)
        ]
        yield Model(name, None, inputs, graph.is_quantized)


def catalog_models(folders: Sequence[Path]) -> Iterator[Model]:
    """The models that a `catalog.json` in one of the folders lists, and that one of them has."""
    for catalog in filter(Path.exists, (folder / "catalog.json" for folder in folders)):
        for entry in json.loads(catalog.read_text()):
            paths = (folder.resolve() / entry["file"] for folder in folders)
            if path := next(filter(Path.exists, paths), None):
                yield Model(path.stem, path, entry["inputs"], not entry["numbers"].startswith("fp"))


def cases_of(model: Model, targets: Sequence[str]) -> Iterator[Case]:
    for target in targets:
        machine, isa = TARGETS[target]
        common = {"backends": ["cpu" if isa else "gpu", "reference"], "isa": isa, "threads": 1}
        for variant, options in _variants(model, target).items():
            name = f"{model.name}:{target}:{variant}"
            yield Case(name, model, machine, common | options, variant.startswith("dynamic"))


def _variants(model: Model, target: str) -> dict[str, dict[str, Any]]:
    """Options by name. The "dynamic" variants are shape-generic code, and the rest specialized."""
    variants: dict[str, dict[str, Any]] = {"default": {}}
    if target not in MAIN_TARGETS:
        return variants
    if model.is_quantized:
        variants["reference-rounding"] = {"rounding": "reference"}
    elif target != "amd-avx2":
        precision = "float16" if target == "gpu" else "bfloat16"
        variants[precision] = {"precision": precision}
    if target != "gpu":
        variants |= {"threads": {"threads": 4}, "dynamic": {}, "dynamic-threads": {"threads": 4}}
    return variants
