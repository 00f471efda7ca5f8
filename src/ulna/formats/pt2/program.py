"""An exported program as plain data, parsed from an archive's JSON with every type checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.pt2.archive import Archive
from ulna.ir.conditions import require
from ulna.ir.types import BOOL, Array, DType, as_dtype, is_float
from ulna.limits import LAYERS, NESTING, OPERANDS, check_array, spend_memory

T = TypeVar("T")
# A number, or a formula of symbols as sympy's `srepr` prints it.
Formula: TypeAlias = "int | str"

SCHEMA_VERSION = 8
DTYPE_NAMES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64"), 1)),
    6: "float16",
    7: "float32",
    8: "float64",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    34: "uint32",
    35: "uint64",
}
_FLOAT32_CODE = 7
STRIDED, KEYWORD = 7, 2
STORED_INPUTS = ("parameter", "buffer", "tensor_constant")
_SAVE_AGAIN = "load it with torch.export.load, and give Ulna the ExportedProgram"


@dataclass(frozen=True)
class Name:
    """An argument that is the tensor or the symbolic number of this name."""

    text: str


@dataclass(frozen=True)
class Opaque:
    """An argument that no translation reads, such as a device or a dtype."""

    kind: str


class Declared(NamedTuple):
    """What the file says of a tensor. `dtype` is None for a complex, sparse or 8-bit float one."""

    dtype: DType | None
    sizes: tuple[Formula, ...]
    strides: tuple[Formula, ...]
    offset: Formula


class Call(NamedTuple):
    """`results` has an item for each of the operator's results: a `Name`, None or a list."""

    name: str
    operator: str
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    results: Sequence[Any]


@dataclass(frozen=True)
class Body:
    """The main graph, or a branch. `sizes` has the formulas of its symbolic integers."""

    inputs: Sequence[Any]
    calls: Sequence[Call]
    outputs: Sequence[Any]
    tensors: Mapping[str, Declared]
    sizes: Mapping[str, Formula]


class Role(NamedTuple):
    """What an input or output is, such as a "buffer", and the name in the module that it is for."""

    kind: str
    target: str


class Program(NamedTuple):
    """`ranges` and `guards` say for which sizes the export is valid. A guard is Python's text.

    `argument_names` are those of the module's `forward`, which guards refer to.
    `example_shapes` are those with which the dynamic inputs were traced, if the file has them.
    `default_dtype` is PyTorch's for a Python float. Only Ulna's own archives record it.
    """

    body: Body
    input_roles: Sequence[Role]
    output_roles: Sequence[Role]
    weights: Mapping[str, Array]
    ranges: Mapping[str, tuple[int | None, int | None]]
    guards: Sequence[str]
    argument_names: Sequence[str]
    torch_version: str
    example_shapes: Mapping[str, tuple[int, ...]]
    default_dtype: DType


def names_in(item: Any) -> Iterator[str]:
    """The names in an argument, or in nested lists of them."""
    if isinstance(item, Name):
        yield item.text
    elif isinstance(item, list | tuple):
        for each in item:
            yield from names_in(each)


def operator_name(target: str) -> str:
    """An ATen overload's short name, such as "add.Tensor" or "relu". Others keep a prefix."""
    short = target.removeprefix("torch.ops.").removeprefix("aten.").removesuffix(".default")
    return short.replace("_operator.", "operator.")


@contextmanager
def _parsing(member: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ModelError(f"{member} lacks the field {error}") from None
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise ModelError(f"{member} is not laid out as PyTorch writes it: {error}") from None


def parse_program(archive: Archive) -> Program:
    members = [n for n in archive.members if n.startswith("models/") and n.endswith(".json")]
    if "models/model.json" in members:
        members = ["models/model.json"]
    if not members:
        raise UnsupportedError(
            "the archive has no exported graph; one from AOTInductor holds only machine code. "
            "Save the program with torch.export.save"
        )
    if len(members) > 1:
        raise UnsupportedError(f"the archive has several programs, {members}; save one alone")
    (member,) = members
    document = archive.json(member)
    with _parsing(member):
        if (version := document["schema_version"]["major"]) != SCHEMA_VERSION:
            raise UnsupportedError(f"the archive has schema {version!r}; {_SAVE_AGAIN}")
        module = document["graph_module"]
        body = _body(module["graph"], depth=0)
        inputs, outputs = (
            [_role(spec) for spec in module["signature"][f"{side}_specs"]]
            for side in ("input", "output")
        )
        ranges = {
            symbol: (_bound(ends["min_val"]), _bound(ends["max_val"]))
            for symbol, ends in document["range_constraints"].items()
        }
        guards = [_checked(guard, str) for guard in document.get("guards_code", ())]
        argument_names = _argument_names(module.get("module_call_graph", ()))
        torch_version = _checked(document.get("torch_version", ""), str)
        examples = _example_shapes(module["graph"]["tensor_values"], body.inputs)
        default_dtype = as_dtype(DTYPE_NAMES[document.get("default_dtype", _FLOAT32_CODE)])
    require(is_float(default_dtype), "the program's default dtype is not a float")
    fits = (len(inputs), len(outputs)) == (len(body.inputs), len(body.outputs))
    require(fits, "the program's signature does not match its graph")
    wanted = {role.target for role in inputs if role.kind in STORED_INPUTS}
    weights = _weights(archive, member.removeprefix("models/").removesuffix(".json"), wanted)
    return Program(
        body,
        inputs,
        outputs,
        weights,
        ranges,
        guards,
        argument_names,
        torch_version,
        examples,
        default_dtype,
    )


def _checked(item: Any, kind: type[T]) -> T:
    if type(item) is not kind or (isinstance(item, int) and not -(2**63) <= item < 2**64):
        raise TypeError(f"expected {kind.__name__}, but got {item!r:.40}")
    return item


def _bound(item: Any) -> int | None:
    return None if item is None else _checked(item, int)


def _variant(union: Any) -> tuple[str, Any]:
    ((tag, content),) = union.items()
    return tag, content


def _role(spec: Any) -> Role:
    kind, fields = _variant(spec)
    target = next((value for key, value in fields.items() if key.endswith("_name")), "")
    return Role(kind, _checked(target, str))


def _argument_names(modules: Any) -> list[str]:
    """The parameters of the root module's `forward`. A file lists the root module first."""
    signature = (modules and modules[0].get("signature")) or {}
    return [_checked(name, str) for name in signature.get("forward_arg_names") or ()]


def _formula(union: Any) -> Formula:
    tag, content = _variant(union)
    return _checked(content, int) if tag == "as_int" else _checked(content["expr_str"], str)


def _declared(meta: Any) -> Declared:
    name = DTYPE_NAMES.get(meta["dtype"]) if meta["layout"] == STRIDED else None
    sizes, strides = (tuple(map(_formula, meta[key])) for key in ("sizes", "strides"))
    if name and len(sizes) != len(strides):
        raise ValueError("a tensor needs a stride for each axis")
    offset = _formula(meta["storage_offset"])
    return Declared(as_dtype(name) if name else None, sizes, strides, offset)


def _example_shapes(tensors: Any, inputs: Sequence[Any]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name in (name for name in names_in(inputs) if name in tensors):
        sizes = tensors[name]["sizes"]
        hints = [size["as_expr"].get("hint") if "as_expr" in size else size for size in sizes]
        if hints != sizes and all(hints):
            shapes[name] = tuple(max(_checked(hint["as_int"], int), 0) for hint in hints)
    return shapes


def _body(graph: Any, depth: int) -> Body:
    NESTING.check(depth, "the program's branches have")
    LAYERS.spend(len(graph["nodes"]), "the program has")
    return Body(
        [_argument(each, depth) for each in graph["inputs"]],
        [_call(node, depth) for node in graph["nodes"]],
        [_argument(each, depth) for each in graph["outputs"]],
        {name: _declared(meta) for name, meta in graph["tensor_values"].items()},
        {name: _formula(size) for name, size in graph["sym_int_values"].items()},
    )


def _call(node: Any, depth: int) -> Call:
    arguments, keywords = [], {}
    for each in node["inputs"]:
        if each.get("kind") == KEYWORD:
            keywords[_checked(each["name"], str)] = _argument(each["arg"], depth)
        else:
            arguments.append(_argument(each["arg"], depth))
    results = [_argument(each, depth) for each in node["outputs"]]
    operator = operator_name(_checked(node["target"], str))
    name = _checked(node.get("name") or next(names_in(results), operator), str)
    return Call(name, operator, arguments, keywords, results)


def _argument(union: Any, depth: int) -> Any:
    tag, content = _variant(union)
    if tag in ("as_tensors", "as_ints", "as_floats", "as_bools", "as_optional_tensors") or (
        tag.startswith("as_sym_") and tag.endswith("s")
    ):
        OPERANDS.check(len(content), "an argument lists")
        return [_argument({tag[:-1]: each}, depth) for each in _checked(content, list)]
    match tag:
        case "as_none":
            return None
        case "as_tensor":
            return Name(_checked(content["name"], str))
        case "as_name":
            return Name(_checked(content, str))
        case "as_int":
            return _checked(content, int)
        case "as_float":
            return float(content)  # Infinity and NaN are written as text.
        case "as_bool":
            return _checked(content, bool)
        case "as_string":
            return _checked(content, str)
        case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
            return _argument(content, depth)
        case "as_graph":
            return _body(content["graph"], depth + 1)
    return Opaque(tag.removeprefix("as_").removeprefix("other_"))


def _weights(archive: Archive, model: str, wanted: set[str]) -> dict[str, Array]:
    weights = {}
    for folder in ("weights", "constants"):
        member = f"data/{folder}/{model}_{folder}_config.json"
        if member not in archive.members:
            if f"data/{folder}/{model}.pt" in archive.members:
                raise UnsupportedError(
                    f"the archive's {folder} are a pickle, as PyTorch wrote them before 2.9, and "
                    f"Ulna unpickles nothing. If you trust the file, {_SAVE_AGAIN}"
                )
            continue
        document = archive.json(member)
        with _parsing(member):
            for name, entry in document["config"].items():
                if name in wanted:
                    weights[name] = _stored_tensor(archive, folder, name, entry)
    if missing := wanted - weights.keys():
        raise ModelError(f"the archive lacks the tensor {min(missing)!r}")
    return weights


def _stored_tensor(archive: Archive, folder: str, name: str, entry: Any) -> Array:
    if entry["use_pickle"]:
        raise UnsupportedError(
            f"{name!r} is stored as a pickle, as a tensor subclass is, and Ulna unpickles nothing"
        )
    dtype, *layout = _declared(entry["tensor_meta"])
    if dtype is None:
        raise UnsupportedError(f"{name!r} is complex, sparse or of 8-bit floats")
    numbers: Any = layout
    shape, strides = ([_checked(n, int) for n in each] for each in numbers[:2])
    offset = _checked(numbers[2], int)
    check_array(shape, dtype.itemsize)
    if 0 in shape:
        return np.empty(shape, dtype)
    storage = archive.read(f"data/{folder}/{_checked(entry['path_name'], str)}")
    require(len(storage), "{!r} has no data: it was exported from meta or fake tensors", name)
    end = offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    fits = min([offset, *strides]) >= 0 and end * dtype.itemsize <= len(storage)
    require(fits, "{!r} does not lie within its {} bytes", name, len(storage))
    steps = [step * dtype.itemsize * (size > 1) for size, step in zip(shape, strides, strict=True)]
    array: Array = np.ndarray(shape, dtype, storage, offset * dtype.itemsize, steps)
    if dtype != BOOL and array.flags.aligned and array.flags.c_contiguous:
        return array
    spend_memory(array.nbytes)
    # Generated code relies on a bool being 0 or 1.
    return np.array(array.view(np.uint8) != 0 if dtype == BOOL else array, order="C")
