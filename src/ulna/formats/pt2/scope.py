"""Translating the calls of one graph in order, with the values of its names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ulna.errors import ModelError, UndecidedError, UnsupportedError
from ulna.formats.pt2.operators import translations
from ulna.formats.pt2.program import Body, Call, Declared, Name, names_in
from ulna.formats.pt2.sizes import Sizes
from ulna.ir.conditions import require
from ulna.ir.dims import Dim, Expr, Shape, bounds
from ulna.ir.nodes import Layer, Value, origin
from ulna.ir.types import DType, TensorType
from ulna.limits import check_tensor
from ulna.ops.elementwise import cast
from ulna.ops.known import sizes_in
from ulna.ops.movement import reshape

NOT_REAL = "it has a tensor that is complex, sparse or of 8-bit floats"
_UNKNOWN = "Ulna has no such operator"
_NOT_FUNCTIONAL = "it changes a tensor in place that is also seen by another name"


class RefusedCallsError(UnsupportedError):
    """`reasons` has the operator and the cause for each call that cannot run, by its name."""

    def __init__(self, reasons: Mapping[str, tuple[str, str]]) -> None:
        super().__init__(reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        first_names: dict[tuple[str, str], str] = {}
        for name, reason in self.reasons.items():
            first_names.setdefault(reason, name)
        lines = [f"  {name!r} ({operator}): {why}" for (operator, why), name in first_names.items()]
        if any(why in (_UNKNOWN, _NOT_FUNCTIONAL) for _, why in first_names):
            lines.append(
                "PyTorch can rewrite most operators as those of Core ATen. If this file is not "
                "yet, save it with torch.export.save(program.run_decompositions(), path)."
            )
        return "\n".join(["the model has layers that Ulna cannot run:", *lines])


class _LostError(Exception):
    """A call reads a result of one that was refused."""


class Scope:
    def __init__(
        self, body: Body, sizes: Sizes, default_dtype: DType, arguments: Sequence[Any]
    ) -> None:
        require(len(arguments) == len(body.inputs), "a subgraph is given too many or few operands")
        self.body, self.sizes, self.default_dtype = body, sizes, default_dtype
        given = zip(body.inputs, arguments, strict=True)
        self.values = {name.text: value for name, value in given if isinstance(name, Name)}
        self.layers: list[Layer] = []
        operands = [[*call.arguments, *call.keywords.values()] for call in body.calls]
        self.read = set(names_in([body.outputs, operands]))
        self._refusals: dict[str, tuple[str, str]] = {}
        # An export that was not decomposed has in-place operators. One is read as its functional
        # form, which is right unless the old contents are seen again: through the caller's own
        # tensor, or through another name for the same memory.
        self._inputs = set(self.values)
        self._bases: dict[str, str] = {}
        self._views: dict[str, list[str]] = defaultdict(list)
        self._overwritten: dict[str, Call] = {}

    def translate(self, makes_layers: bool = False) -> list[Any]:
        """The graph's outputs. One error lists every call that Ulna cannot run."""
        for call in self.body.calls:
            if makes_layers:
                outputs = tuple(n for n in names_in(call.results) if n in self.body.tensors)
                self.layers.append(Layer(len(self.layers), call.name, call.operator, outputs))
                with origin(self.layers[-1]):
                    self._attempt(call)
            else:
                self._attempt(call)
        try:
            outputs_found: list[Any] = self._resolved(self.body.outputs)
        except _LostError:
            outputs_found = []
        if self._refusals:
            raise RefusedCallsError(self._refusals)
        return outputs_found

    def _attempt(self, call: Call) -> None:
        try:
            self._translate(call)
        except UnsupportedError as error:
            self._refusals[call.name] = call.operator, str(error)
            self._stand_in(call)
        except _LostError:
            self._stand_in(call)
        except ModelError as error:
            raise ModelError(f"the layer {call.name!r} ({call.operator}): {error}") from None

    def _stand_in(self, call: Call) -> None:
        """Give a refused call's results their declared types, to find the refusals after it."""
        for name in names_in(call.results):
            declared = self.body.tensors.get(name)
            shape: Any = tuple(map(self.sizes.find, declared.sizes if declared else ()))
            if declared and declared.dtype and None not in shape:
                self.values[name] = Value(TensorType(shape, declared.dtype))

    def _resolved(self, item: Any) -> Any:
        if isinstance(item, list):
            return [self._resolved(each) for each in item]
        if not isinstance(item, Name):
            return item
        if writer := self._overwritten.get(item.text):
            self._refusals[writer.name] = writer.operator, _NOT_FUNCTIONAL
        if item.text not in self.values:
            require(self._refusals, "{!r} is read before it is computed", item.text)
            raise _LostError
        return self.values[item.text]

    def _translate(self, call: Call) -> None:
        names = list(names_in(call.results))
        # A size's formula is shorter than the steps to it, which may pass through floats.
        formula = self.body.sizes.get(names[0]) if len(names) == 1 else None
        if formula is not None and (size := self.sizes.find(formula)) is not None:
            self.values[names[0]] = size
            return
        stem, dot, overload = call.operator.partition(".")
        in_place = stem.endswith("_") and not stem.endswith("__")
        functional = stem[:-1] + dot + overload if in_place else call.operator
        if (translation := translations().get(functional)) is None:
            raise UnsupportedError(_UNKNOWN)
        if any(x.dtype is None for x in map(self.body.tensors.get, names) if x):
            raise UnsupportedError(NOT_REAL)
        keywords = {name: self._resolved(x) for name, x in call.keywords.items()}
        site = _Site(self, call, functional.partition(".")[0], overload, names)
        found = translation(site, self._resolved(call.arguments), keywords)
        if in_place or translation.aliases:
            self._track_memory(call, names, in_place)
        found = list(found) if isinstance(found, list | tuple) else [found]
        for position, name in enumerate(names):
            if position < len(found) and found[position] is not None:
                self.values[name] = self._as_declared(name, found[position])
            elif name in self.read:
                raise UnsupportedError(f"Ulna does not compute its result {position}")

    def _track_memory(self, call: Call, results: Sequence[str], in_place: bool) -> None:
        operand = next(names_in(call.arguments), "")
        base = self._bases.get(operand, operand)
        if in_place and call.operator != "detach_":
            if base in self._inputs:
                raise UnsupportedError(_NOT_FUNCTIONAL)
            self._overwritten.update(dict.fromkeys([base, *self._views.pop(base, ())], call))
        self._bases.update(dict.fromkeys(results, base))
        self._views[base] += results

    def _as_declared(self, name: str, value: Any) -> Any:
        """`value` in the file's dtype, and with the file's formulas for its sizes.

        Those are simpler than Ulna's own, since PyTorch knew the sizes' ranges. They are not
        trusted: the reshape checks them, at load or in each run.
        """
        if (declared := self.body.tensors.get(name)) is None:
            formula = self.body.sizes.get(name)
            if isinstance(value, Expr | int) and formula and self.sizes.find(formula) is None:
                self.sizes.learn(formula, value)
            return value
        require(isinstance(value, Value), "{!r} is not a tensor", name)
        require(value.rank == len(declared.sizes), "it gives {}, unlike the file", value.type)
        shape = []
        for size, formula in zip(value.shape, declared.sizes, strict=True):
            if (stated := self.sizes.find(formula)) is None:
                self.sizes.learn(formula, stated := size)
            is_open = isinstance(stated, Expr) or isinstance(size, Expr)
            require(is_open or stated == size, "it gives {}, unlike the file", value.type)
            shape.append(stated)
        check_tensor(shape, 1)
        assert declared.dtype is not None
        return cast(reshape(value, shape), declared.dtype)


@dataclass
class _Site:
    scope: Scope
    call: Call
    operator: str
    overload: str
    results: Sequence[str]

    def _declared(self, names: Sequence[str]) -> Declared:
        declared = self.scope.body.tensors.get(names[0]) if names else None
        if declared is None:
            raise ModelError("the file does not describe its tensor")
        return declared

    @property
    def dtype(self) -> DType:
        dtype = self._declared(self.results).dtype
        assert dtype is not None
        return dtype

    @property
    def default_dtype(self) -> DType:
        return self.scope.default_dtype

    @property
    def result_count(self) -> int:
        return len(self.results)

    @property
    def rank(self) -> int:
        return len(self._declared(self.results).sizes)

    def size(self, axis: int) -> Dim | None:
        sizes = self._declared(self.results).sizes
        return self.scope.sizes.find(sizes[axis]) if 0 <= axis < len(sizes) else None

    def wants(self, position: int) -> bool:
        return position < len(self.results) and self.results[position] in self.scope.read

    def operand_layout(self) -> tuple[Shape, Dim | None]:
        declared = self._declared(list(names_in(self.call.arguments)))
        strides: Any = tuple(map(self.scope.sizes.find, declared.strides))
        if any(each is None for each in strides):
            raise UndecidedError("its operand's strides are not known")
        return strides, self.scope.sizes.find(declared.offset)

    def define(self, number: Value) -> Dim:
        low = self.scope.sizes.least(self.scope.body.sizes.get(next(iter(self.results), "")))
        return sizes_in(reshape(number, ()), -float("inf") if low is None else min(low, 0))[0]

    def assume(self, truth: Dim, rule: str) -> None:
        self.scope.sizes.margins.append((truth - 1, rule))

    def inline(
        self, body: Body, arguments: Sequence[Any], is_conditional: bool = False
    ) -> list[Any]:
        sizes = self.scope.sizes
        before = len(sizes.margins)
        results = Scope(body, sizes, self.default_dtype, arguments).translate()
        if is_conditional and any(bounds(margin)[0] < 0 for margin, _ in sizes.margins[before:]):
            raise UnsupportedError("its subgraph has an assertion")
        return results
