"""Arithmetic on the elements of small tensors, which may be symbolic, fractional or not known."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Expr


@dataclass(frozen=True, slots=True)
class Ratio:
    """A symbolic fraction, as when a size is cast to float and scaled. `bottom` is positive."""

    top: Dim
    bottom: Dim = 1


Scalar: TypeAlias = int | float | Expr | Ratio | None
"""One element. Booleans are 0 and 1, and None is an element that is not known."""


def symbolic_parts(value: Scalar) -> tuple[Expr, ...]:
    """The symbolic sizes that an element is made of."""
    parts = (value.top, value.bottom) if isinstance(value, Ratio) else (value,)
    return tuple(part for part in parts if isinstance(part, Expr))


def as_ratio(value: Scalar) -> Ratio | None:
    if isinstance(value, int | Expr):
        return Ratio(value)
    if not isinstance(value, float):
        return value
    if not math.isfinite(value):
        return None
    # A float32 0.7 is meant as 7/10, and rounds to the same products.
    meant = Fraction(value).limit_denominator(10_000)
    fraction = meant if math.isclose(meant, value, rel_tol=1e-7) else Fraction(value)
    return Ratio(fraction.numerator, fraction.denominator)


def ratio(top: Dim, bottom: Dim) -> Scalar:
    """`top / bottom` in its simplest form."""
    if bottom == 0:
        return None
    if isinstance(top, int) and isinstance(bottom, int):
        return top / bottom
    if dims.less_equal(bottom, -1):
        top, bottom = -top, -bottom
    exact = dims.exact_quotient(top, bottom)
    if exact is not None:
        return exact
    return Ratio(top, bottom) if dims.less_equal(0, bottom) else None


def _over_one_bottom(
    a: Scalar, b: Scalar, rule: Callable[[Dim, Dim], Dim], scaled: bool = True
) -> Scalar:
    """Apply a rule on integers to two numbers, after bringing them to one denominator."""
    if isinstance(a, int | Expr) and isinstance(b, int | Expr):
        return rule(a, b)
    x, y = as_ratio(a), as_ratio(b)
    if x is None or y is None:
        return None
    top = rule(x.top * y.bottom, y.top * x.bottom)
    return ratio(top, x.bottom * y.bottom) if scaled else top


def add(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, int | float) and isinstance(b, int | float):
        return a + b
    return _over_one_bottom(a, b, lambda x, y: x + y)


def subtract(a: Scalar, b: Scalar) -> Scalar:
    return add(a, multiply(b, -1))


def multiply(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, int | float) and isinstance(b, int | float):
        return a * b
    if isinstance(a, int | Expr) and isinstance(b, int | Expr):
        return a * b
    x, y = as_ratio(a), as_ratio(b)
    return ratio(x.top * y.top, x.bottom * y.bottom) if x and y else None


def divide(a: Scalar, b: Scalar) -> Scalar:
    """True division."""
    if isinstance(a, int | float) and isinstance(b, int | float):
        return a / b if b else None
    x, y = as_ratio(a), as_ratio(b)
    return ratio(x.top * y.bottom, x.bottom * y.top) if x and y else None


def divide_toward_zero(a: Scalar, b: Scalar) -> Dim | None:
    """Integer division as in C, which is ONNX's."""
    if isinstance(a, int) and isinstance(b, int):
        return truncate(Ratio(a if b > 0 else -a, abs(b))) if b else None
    return truncate(divide(a, b))


def smaller(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, int | float) and isinstance(b, int | float):
        return min(a, b)
    return _over_one_bottom(a, b, dims.minimum)


def larger(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, int | float) and isinstance(b, int | float):
        return max(a, b)
    return _over_one_bottom(a, b, dims.maximum)


def is_less(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, int | float) and isinstance(b, int | float):
        return int(a < b)
    return _over_one_bottom(a, b, dims.is_less, scaled=False)


def is_equal(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, int | float) and isinstance(b, int | float):
        return int(a == b)
    return _over_one_bottom(a, b, dims.is_equal, scaled=False)


def select(condition: Scalar, then: Scalar, otherwise: Scalar) -> Scalar:
    if isinstance(condition, int):
        return then if condition else otherwise
    if then == otherwise:
        return then
    if isinstance(condition, Expr) and isinstance(then, Dim) and isinstance(otherwise, Dim):
        return dims.select(condition, then, otherwise)
    return add(otherwise, multiply(condition, subtract(then, otherwise)))


def floor(value: Scalar) -> Dim | None:
    if isinstance(value, float):
        return math.floor(value) if math.isfinite(value) else None
    return value.top // value.bottom if isinstance(value, Ratio) else value


def ceil(value: Scalar) -> Dim | None:
    if isinstance(value, float):
        return math.ceil(value) if math.isfinite(value) else None
    return dims.ceil_divide(value.top, value.bottom) if isinstance(value, Ratio) else value


def truncate(value: Scalar) -> Dim | None:
    if isinstance(value, float):
        return int(value) if math.isfinite(value) else None
    if not isinstance(value, Ratio):
        return value
    above, below = dims.maximum(value.top, 0), dims.maximum(-value.top, 0)
    return above // value.bottom - below // value.bottom
