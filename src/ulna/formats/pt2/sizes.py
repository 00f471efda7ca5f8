"""PyTorch's symbolic sizes as Ulna's. A formula is parsed into a tree, and never evaluated.

A truth about sizes is a size too: 1 where it holds, and 0 where it does not.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from ulna.errors import UndecidedError
from ulna.formats.pt2.program import Formula
from ulna.ir import dims
from ulna.ir.dims import Dim, Expr, Shape, as_atom
from ulna.ops.known import remainder_identities

_LONGEST_FORMULA = 20_000
_HIGHEST_POWER = 8
# PyTorch writes the largest int64, less one, for "no limit".
_NO_LIMIT = 2**62


def at_most(a: Dim, b: Dim) -> Dim:
    return dims.minimum(dims.maximum(b - a + 1, 0), 1)


def _equal(a: Dim, b: Dim) -> Dim:
    return 1 if a == b else dims.minimum(at_most(a, b), at_most(b, a))


def _divisor(b: Dim) -> Dim:
    if b == 0:
        raise UndecidedError("a size is divided by zero")
    return b


def _power(base: Dim, exponent: Dim) -> Dim:
    if not 0 <= int(exponent) <= _HIGHEST_POWER:
        raise UndecidedError(f"a size is raised to the power {exponent}")
    return dims.product([base] * int(exponent))


def _with_remainder(size: Dim) -> Dim:
    """`size` with `n // k * k` as `n - n % k`, if that shows it to be bounded.

    The padding that keeps an image's size has this form. Without bounds, the formula of a size
    would triple with each strided layer.
    """
    rewritten = (size + zero for zero in remainder_identities(size))
    return next((x for x in rewritten if all(map(math.isfinite, dims.bounds(x)))), size)


# By the names in Python's module `operator`, where it has them.
FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    "floordiv": lambda a, b: a // _divisor(b),
    "mod": lambda a, b: a % _divisor(b),
    "pow": _power,
    "max": lambda a, b: dims.maximum(_with_remainder(a), _with_remainder(b)),
    "min": dims.minimum,
    "le": at_most,
    "lt": lambda a, b: at_most(a + 1, b),
    "ge": lambda a, b: at_most(b, a),
    "gt": lambda a, b: at_most(b + 1, a),
    "eq": _equal,
    "ne": lambda a, b: 1 - _equal(a, b),
}
# The classes of sympy, of PyTorch's additions to it, and of Python's syntax tree.
_MEANINGS = {
    name: FUNCTIONS[meaning]
    for meaning, names in {
        "add": "Add",
        "sub": "Sub",
        "mul": "Mul Mult",
        "pow": "Pow PowByNatural",
        "floordiv": "FloorDiv CleanDiv",
        "mod": "Mod PythonMod",
        "max": "Max max Or",
        "min": "Min min And",
        "le": "LtE",
        "lt": "Lt",
        "ge": "GtE",
        "gt": "Gt",
        "eq": "Eq",
        "ne": "NotEq",
    }.items()
    for name in names.split()
}


def apply(function: Callable[[Dim, Dim], Dim], *operands: Dim) -> Dim:
    """`function` over `operands`, or an `UndecidedError` if that is too large for a size."""
    result = reduce(function, operands)
    if isinstance(result, Expr):
        dims.check_formula(result)
    numbers = [result.constant, *result.terms.values()] if isinstance(result, Expr) else [result]
    if max(map(abs, numbers)) >= 2**63:
        raise UndecidedError("a size does not fit in 64 bits")
    return result


def parse(text: str, longest: int = _LONGEST_FORMULA) -> ast.expr:
    """The syntax tree of `text`.

    Text that is too long or is no expression gives the constant `None`, which matches no size.
    """
    try:
        if len(text) <= longest:
            return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    return ast.Constant(None)


def _symbol_name(tree: ast.expr) -> str | None:
    match tree:
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            return name
    return None


class Sizes:
    """The meanings that a program's symbols have been given so far."""

    def __init__(self, ranges: Mapping[str, tuple[int | None, int | None]]) -> None:
        self._ranges = ranges
        self._symbols: dict[str, Dim] = {}
        self._formulas: dict[str, Dim] = {}
        # Each is a number that must not be negative, and the rule that it stands for.
        self.margins: list[tuple[Dim, str]] = []

    def find(self, formula: Formula) -> Dim | None:
        """None if the formula has a symbol with no meaning yet, or a function that Ulna lacks."""
        if isinstance(formula, int):
            return formula
        if formula not in self._formulas:
            try:
                self._formulas[formula] = self._size(parse(formula))
            except (UndecidedError, RecursionError):
                return None
        return self._formulas[formula]

    def least(self, formula: Formula | None) -> int | None:
        """The stated lower bound of a formula that is one symbol."""
        name = _symbol_name(parse(formula)) if isinstance(formula, str) else None
        low = self._ranges.get(name or "", (None, None))[0]
        # PyTorch traces with sizes of 2 or more, and then runs on smaller ones too.
        return 1 if low == 2 else low

    def learn(self, formula: Formula, size: Dim) -> None:
        """Give a formula that `find` does not know the meaning `size`."""
        assert isinstance(formula, str)
        self._formulas[formula] = size
        if name := _symbol_name(parse(formula)):
            self._symbols[name] = size
            if (high := self._ranges.get(name, (None, None))[1]) is not None and high < _NO_LIMIT:
                self.margins.append((high - size, f"it was exported for {size} up to {high}"))

    def declare_inputs(self, shapes: Mapping[str, tuple[Formula, ...]]) -> dict[str, Shape]:
        """The inputs' shapes. An axis that brings a new symbol is named after its place."""
        places = [(n, axis, f) for n, shape in shapes.items() for axis, f in enumerate(shape)]
        # Bare symbols come first, since the longer formulas may be made of them.
        for name, axis, formula in sorted(places, key=lambda place: len(str(place[2]))):
            if self.find(formula) is None:
                assert isinstance(formula, str)
                size = dims.symbol(f"{name}.{axis}", max(self.least(formula) or 0, 0))
                self._solve(formula, size)
                self.learn(formula, size)
        found: Any = {name: tuple(map(self.find, shape)) for name, shape in shapes.items()}
        return dict(found)

    def _solve(self, formula: str, size: Dim) -> None:
        """If `size` is `a * s + b`, as a derived dimension is, find the meaning of `s`."""
        tree = parse(formula)
        names = {name for x in ast.walk(tree) if (name := _symbol_name(x))}  # type: ignore[arg-type]
        if _symbol_name(tree) or len(unknown := names - self._symbols.keys()) != 1:
            return
        (name,) = unknown
        self._symbols[name] = trial = dims.symbol("?")
        try:
            line = self._size(tree)
        except (UndecidedError, RecursionError):
            line = 0
        del self._symbols[name]
        if isinstance(line, Expr) and list(line.terms) == [(as_atom(trial),)]:
            (step,), start = line.terms.values(), line.constant
            self.learn(f"Symbol({name!r})", (size - start) // step)
            rule = f"it was exported for {size} of the form {step} * n + {start}"
            self.margins.append((-((size - start) % abs(step)), rule))

    def _size(self, tree: ast.expr) -> Dim:
        if (name := _symbol_name(tree)) in self._symbols:
            return self._symbols[name]
        match tree:
            case ast.Constant(int(number)):
                return apply(operator.add, int(number))
            case ast.UnaryOp(ast.USub(), operand):
                return -self._size(operand)
            case ast.UnaryOp(ast.Not(), operand):
                return 1 - self._size(operand)
            case ast.Call(ast.Name("Integer" | "Identity"), [operand]):
                return self._size(operand)
            case ast.Call(ast.Name("FloorToInt" | "TruncToInt" | "CeilToInt" as kind), [operand]):
                return self._rounded(kind.removesuffix("ToInt").lower(), operand)
            case ast.Call(ast.Name(function), [_, *_] as operands):
                return self._applied(function, *operands)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._applied(type(op).__name__, left, right)
            case ast.BoolOp(connective, operands):
                return self._applied(type(connective).__name__, *operands)
        raise UndecidedError("a formula is not about known sizes")

    def _applied(self, function: str, *operands: ast.expr) -> Dim:
        if function not in _MEANINGS:
            raise UndecidedError(f"there is no function {function} of sizes")
        return apply(_MEANINGS[function], *map(self._size, operands))

    def _rounded(self, rounding: str, tree: ast.expr) -> Dim:
        top, bottom = self._ratio(tree)
        if rounding == "trunc" and (top < 0 or bottom < 0):
            raise UndecidedError("a negative size is truncated")
        sign = -1 if rounding == "ceil" else 1
        return sign * apply(FUNCTIONS["floordiv"], sign * top, bottom)

    def _ratio(self, tree: ast.expr) -> tuple[Dim, Dim]:
        """A float formula as a fraction, for those in which rounding cannot matter."""
        match tree:
            case ast.Call(ast.Name("IntTrueDiv"), [top, bottom]) | ast.BinOp(
                top, ast.Div(), bottom
            ):
                return self._size(top), self._size(bottom)
            case ast.Call(ast.Name("ToFloat") | ast.Attribute(_, "sym_float"), [operand]):
                return self._size(operand), 1
            case ast.Call(ast.Name("Mul"), [left, right]) | ast.BinOp(left, ast.Mult(), right):
                (a, b), (c, d) = self._ratio(left), self._ratio(right)
                if all(isinstance(n, int) and n.bit_count() == 1 for n in (b, d)):
                    return apply(operator.mul, a, c), apply(operator.mul, b, d)
            case ast.Call(ast.Name("Float"), [ast.Constant(number)]) | ast.Constant(number):
                whole, _, fraction = (text := str(number)).partition(".")
                if whole.isdecimal() and fraction.isdecimal() and len(text) < 10:
                    ratio = float(text).as_integer_ratio()
                    if ratio[1] <= 1024:
                        return ratio
        raise UndecidedError("a size is computed in floats")
