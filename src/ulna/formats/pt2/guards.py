"""An export's guards: conditions on its inputs' sizes, which PyTorch writes as Python's text.

A guard is parsed into a tree, and never evaluated. It becomes a formula of integers if it can.
Otherwise the model computes it in float64: many guards are about floats, since tracing turns
`int(n ** 0.5)` into a constant and a guard that says so.
"""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any

from ulna.errors import UndecidedError, UnsupportedError
from ulna.formats.pt2.operands import converted, float_arithmetic
from ulna.formats.pt2.sizes import Sizes, parse
from ulna.ir import dims
from ulna.ir.dims import Dim, Expr
from ulna.ir.nodes import Value
from ulna.ir.types import BOOL, FLOAT64, INT64
from ulna.limits import spend_memory
from ulna.ops.elementwise import UNARY, binary, cast, equal, unary, where
from ulna.ops.known import sizes_in

# Each layer with "same" padding triples the text, and a MobileNet's reaches 43,000 characters.
_LONGEST_GUARD = 1 << 20
# Guards on an input's strides or storage are skipped. A model depends only on its inputs' values,
# and computes what PyTorch would for the layout that was traced.
_ABOUT_LAYOUT = re.compile(r"\.(stride\(\)|storage_offset\(\)|_base\.)")
_ARITHMETIC = {"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "Pow": "pow"}
_ARITHMETIC |= {"FloorDiv": "floordiv", "Mod": "mod"}
_BITWISE = {"BitAnd": "and", "BitOr": "or", "BitXor": "xor"}
_COMPARISONS = {"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"}


class Guards(Sizes):
    """`inputs` has the program's own inputs in order: each name, and its tensor or number.

    `argument_names` are those of the module's `forward`.
    """

    def __init__(self, inputs: Sequence[tuple[str, Any]], argument_names: Sequence[str]) -> None:
        super().__init__({})
        self._inputs, self._argument_names = inputs, argument_names
        self._text = b""
        # Guards repeat their subexpressions a lot, so each is translated once, keyed by its text.
        # None marks one that is not an integer.
        self._parts: dict[bytes, Dim | None] = {}

    def margins_of(self, guards: Sequence[str]) -> Iterator[tuple[Dim, str]]:
        """As `Sizes.margins`. A guard that Ulna cannot check is an error."""
        for guard in dict.fromkeys(guards):
            if _ABOUT_LAYOUT.search(guard):
                continue
            line = guard.replace("\n", " ").replace("\r", " ")
            self._text = line.encode(errors="replace")
            shown = line if len(line) <= 200 else f"{line[:200]}..."
            try:
                yield self._size(parse(line, _LONGEST_GUARD)) - 1, f"it was exported for {shown}"
            except (UndecidedError, RecursionError):
                raise UnsupportedError(
                    f"the program is valid only if {shown}, and Ulna cannot check that. Export it "
                    "with strict=True, or with fixed sizes"
                ) from None

    def _size(self, tree: ast.expr) -> Dim:
        if isinstance(tree, ast.Constant):
            return super()._size(tree)
        text = self._text[tree.col_offset : tree.end_col_offset]
        if text not in self._parts:
            spend_memory(len(text))
            self._parts[text] = None
            self._parts[text] = self._integer(tree)
        if (size := self._parts[text]) is None:
            raise UndecidedError("a guard has no formula of integers")
        return size

    def _integer(self, tree: ast.expr) -> Dim:
        match tree:
            case ast.Subscript(ast.Call(ast.Attribute(source, "size")), ast.Constant(int(axis))):
                if isinstance(tensor := self._input(source), Value) and 0 <= axis < tensor.rank:
                    return tensor.shape[axis]
            case ast.Subscript() | ast.Attribute():
                if isinstance(number := self._input(tree), Expr | int):
                    return number
            case ast.Call(ast.Name("abs"), [operand]):
                return dims.maximum(size := self._size(operand), -size)
            case ast.Call(ast.Name("cast_symbool_to_symint_guardless"), [operand]):
                return self._size(operand)
            case ast.Call(ast.Attribute(_, "floor" | "ceil" | "trunc" as rounding), [operand]):
                with suppress(UndecidedError):
                    return self._rounded(rounding, operand)
                return _in_each_run(unary(rounding, self._float(operand)))
            case ast.Call(ast.Name("round"), [operand]):
                return _in_each_run(unary("round", self._float(operand)))
            case ast.Compare(left, [op], [right]) if name := _COMPARISONS.get(type(op).__name__):
                with suppress(UndecidedError):
                    return super()._size(tree)
                return _in_each_run(float_arithmetic(name, self._float(left), self._float(right)))
        return super()._size(tree)

    def _float(self, tree: ast.expr) -> Value:
        with suppress(UndecidedError):
            return converted(self._size(tree), FLOAT64)
        match tree:
            case ast.Constant(float(number)):
                return converted(number, FLOAT64)
            case ast.Attribute(ast.Name("math"), "inf" | "nan" as special):
                return converted(float(special), FLOAT64)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._float(operand)
            case ast.IfExp(test, chosen, other):
                truth = converted(self._size(test), BOOL)
                return where(truth, self._float(chosen), self._float(other))
            case ast.BinOp(left, op, right) if name := _ARITHMETIC.get(type(op).__name__):
                function = _power if name == "pow" else partial(float_arithmetic, name)
                return function(self._float(left), self._float(right))
            case ast.BinOp(left, op, right) if name := _BITWISE.get(type(op).__name__):
                a, b = (cast(self._float(x), INT64) for x in (left, right))
                return cast(binary(name, a, b), FLOAT64)
            case ast.Call(ast.Name("max" | "min" as extreme), [_, *_] as operands):
                return reduce(partial(binary, extreme), map(self._float, operands))
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), [operand]):
                return _function_of_float(name.removeprefix("_sym_"), self._float(operand))
        raise UndecidedError("a guard has a function that Ulna lacks")

    def _input(self, source: ast.expr) -> Any:
        """`L['batch']['ids']` is the input `batch_ids`, or `ids` if `batch` holds the keywords."""
        keys: list[Any] = []
        while True:
            match source:
                case ast.Subscript(source, ast.Constant(key)):
                    keys.insert(0, key)
                case ast.Attribute(source, attribute):
                    keys.insert(0, attribute)
                case _:
                    break
        match keys:
            # A strict export knows its inputs by position.
            case ["flat_args", int(position)] if position < len(self._inputs):
                return self._inputs[position][1]
        paths = ("_".join(map(str, each)) for each in (keys, keys[1:]) if each)
        return next((x for path in paths if (x := self._input_named(path)) is not None), None)

    def _input_named(self, path: str) -> Any:
        """PyTorch numbers the inputs whose names clash, so `x` and `X` become `x` and `x_1`."""
        name, arguments = _as_input_name(path), self._argument_names
        numbered = re.compile(rf"{name}_\d+")
        namesakes = [
            value
            for each, value in self._inputs
            if each == name or (numbered.fullmatch(each) and each not in arguments)
        ]
        spellings = [each for each in arguments if _as_input_name(each) == name]
        if path in spellings and len(spellings) == len(namesakes):
            return namesakes[spellings.index(path)]
        if len(namesakes) > 1:
            raise UndecidedError("a guard may be about either of two inputs")
        return dict(self._inputs).get(name)


def _as_input_name(path: str) -> str:
    return re.sub("[^a-zA-Z0-9]", "_", path).lower()


def _in_each_run(number: Value) -> Dim:
    """A whole number that no formula of integers gives, as a size that the model computes."""
    return sizes_in(cast(number, INT64))[0]


def _power(base: Value, exponent: Value) -> Value:
    """`base ** exponent`. For whole operands it is rounded, since Python's would be exact."""
    power = float_arithmetic("pow", base, exponent)
    whole_base, whole_exponent = unary("round", base), unary("round", unary("abs", exponent))
    is_whole = binary("and", equal(base, whole_base), equal(exponent, whole_exponent))
    return where(is_whole, unary("round", power), power)


def _function_of_float(name: str, x: Value) -> Value:
    if name == "sym_float":
        return x
    if name == "log2":
        # It has to be exact for a power of two, as `ceil(log2(n))` needs.
        estimate = unary("log", x) / math.log(2)
        nearest = unary("round", estimate)
        return where(equal(_power(converted(2, FLOAT64), nearest), x), nearest, estimate)
    if name not in UNARY or not UNARY[name][1](FLOAT64):
        raise UndecidedError(f"there is no function {name} of floats")
    return unary(name, x)
