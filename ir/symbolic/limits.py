"""Sizes whose formulas have grown too long to be of use.

A block that joins a strided copy of its input to a resized one names the input's length twice, so
24 such blocks name it 16 million times. Such a size becomes a symbol, and the planner infers the
graph again with numbers once the dimensions have them. Real models stay below 200 characters.
"""

import math
from collections.abc import Callable

from liverange.ir.scalars import Scalar, symbolic_parts
from liverange.ir.symbolic.polynomial import Dim, Expr, factors_of, memoised
from liverange.ir.tensors import TensorType

MAX_CHARS = 4_000
"""The longest text of one division, `min` or `max`."""
MAX_DEPTH = 16
MAX_TERMS = 128
"""Of a size, and of the product of a tensor's sizes."""


def has_long_formula(kind: TensorType) -> bool:
    shape = kind.known_shape or ()
    return any(map(is_long, (*shape, *(kind.value or ())))) or _multiplies_out(kind)


def shortened(kind: TensorType, named: Callable[[Dim], Dim]) -> TensorType:
    """The type with `named(size)` for each such size, and without such values."""
    if kind.known_shape is None:
        return kind
    is_wide = _multiplies_out(kind)
    shape = (named(n) if is_long(n) or (is_wide and _terms(n) > 1) else n for n in kind.shape)
    values = kind.value and [None if is_long(element) else element for element in kind.value]
    return kind.like(shape).with_values(values or None)


def is_long(value: Scalar) -> bool:
    return not isinstance(value, int | float) and any(map(_is_long_size, symbolic_parts(value)))


@memoised
def _is_long_size(size: Expr) -> bool:
    factors = (factor for factor in factors_of(size) if factor.args)
    nests = any(len(factor.text) > MAX_CHARS or factor.depth > MAX_DEPTH for factor in factors)
    return nests or len(size.terms) > MAX_TERMS


def _terms(size: Dim) -> int:
    return len(size.terms) if isinstance(size, Expr) else 1


def _multiplies_out(kind: TensorType) -> bool:
    sums = [count for count in map(_terms, kind.known_shape or ()) if count > 1]
    return len(sums) > 1 and math.prod(sums) > MAX_TERMS
