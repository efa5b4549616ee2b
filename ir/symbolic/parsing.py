"""Sizes written as text, such as `past + seq` or `floor(height/2)`. Nothing is run as code."""

import ast
import functools
import re
import warnings
from collections.abc import Callable, Mapping

from liverange.ir import scalars
from liverange.ir.scalars import Ratio, Scalar
from liverange.ir.symbolic.dims import Dim, Expr

MAX_DIM_TEXT_CHARS = 2_000
_MAX_POWER = 64


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    return scalars.subtract(a, scalars.multiply(b, _quotient(a, b)))


def _quotient(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b else None
    return scalars.floor(scalars.divide(a, b))


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    if not isinstance(exponent, int) or not 0 <= exponent <= _MAX_POWER:
        return None
    if isinstance(base, int) and base.bit_length() * exponent > 4096:
        return None
    result: Scalar = 1
    for _ in range(exponent):
        result = scalars.multiply(result, base)
    return result


_BINARY: dict[type | str, Callable[[Scalar, Scalar], Scalar]] = {
    ast.Add: scalars.add,
    ast.Sub: scalars.subtract,
    ast.Mult: scalars.multiply,
    ast.Div: scalars.divide,
    ast.FloorDiv: _quotient,
    ast.Mod: _remainder,
    ast.Pow: _power,
    "min": scalars.smaller,
    "max": scalars.larger,
    "mod": _remainder,
    "floordiv": _quotient,
}
_UNARY = {"floor": scalars.floor, "ceil": scalars.ceil, "ceiling": scalars.ceil}


def parse_dim(text: str, names: Mapping[str, Dim]) -> Dim | None:
    """The size that `text` describes in terms of `names`, or None if it is no such expression."""
    text = text.strip()
    if text in names:
        return names[text]
    if len(text) > MAX_DIM_TEXT_CHARS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(re.sub(r"(?<![\w.\"'])0+(?=\d)", "", text), mode="eval")
        value = _value(tree.body, names)
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError):
        return None
    if isinstance(value, Ratio):
        return scalars.floor(value)
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value if isinstance(value, int | Expr) else None


def _value(node: ast.expr, names: Mapping[str, Dim]) -> Scalar:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return number
        case ast.Name(id=name) | ast.Subscript(ast.Name("dims"), ast.Constant(str() as name)):
            return names.get(name)
        case ast.UnaryOp(ast.USub(), operand):
            return scalars.multiply(_value(operand, names), -1)
        case ast.BinOp(left, op, right) if type(op) in _BINARY:
            return _BINARY[type(op)](_value(left, names), _value(right, names))
        case ast.Call(ast.Name(name), [arg], []) if name.lower() in _UNARY:
            return _UNARY[name.lower()](_value(arg, names))
        case ast.Call(ast.Name(name), [_, _, *_] as args, []) if name.lower() in _BINARY:
            return functools.reduce(_BINARY[name.lower()], (_value(arg, names) for arg in args))
    return None
