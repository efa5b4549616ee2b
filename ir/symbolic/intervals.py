"""The least and the most that a size can be while its symbols stay within given ranges.

    >>> n = symbol("n")
    >>> within = Intervals({"n": (9, 11)})
    >>> within(4 * n + 1), within(n % 4)
    ((37, 45), (1, 3))

Each use of a symbol is taken by itself, so the ends may be wider than the truth, and never
narrower. They are exact where every range is one number.
"""

import math
from collections.abc import Mapping

from liverange.ir.symbolic.polynomial import Atom, Bound, Dim, Expr, Span, sum_range

_ANYTHING = (-math.inf, math.inf)


class Intervals:
    """A symbol without a range has its own, up to its bound if a node's data decides it."""

    def __init__(self, ranges: Mapping[str, Span]) -> None:
        self.ranges = ranges
        self._known: dict[Expr | Atom, Span] = {}

    def __call__(self, size: Dim) -> Span:
        if isinstance(size, int):
            return size, size
        if size not in self._known:
            self._known[size] = sum_range(size.terms, self._factor)
        return self._known[size]

    def _factor(self, factor: Atom) -> Span:
        if factor not in self._known:
            self._known[factor] = self._call(factor) if factor.args else self._symbol(factor)
        return self._known[factor]

    def _symbol(self, symbol: Atom) -> Span:
        if symbol.name in self.ranges:
            return self.ranges[symbol.name]
        bound = symbol.unknown.bound if symbol.unknown else None
        return symbol.low, symbol.high if bound is None else max(self(bound)[1], symbol.low)

    def _call(self, factor: Atom) -> Span:
        spans = [self(arg) for arg in factor.args]
        if factor.kind in ("min", "max"):
            pick = min if factor.kind == "min" else max
            return pick(low for low, _ in spans), pick(high for _, high in spans)
        return _quotient(*spans) if factor.kind == "//" else _remainder(*spans)


def _quotient(top: Span, bottom: Span) -> Span:
    if bottom[0] <= 0 <= bottom[1]:
        return _ANYTHING
    ends = [_divided(a, b) for a in top for b in bottom]
    return min(ends), max(ends)


def _divided(a: Bound, b: Bound) -> Bound:
    if isinstance(a, float):
        return a if b > 0 else -a
    return a // b if isinstance(b, int) else -(a != 0 and (a > 0) != (b > 0))


def _remainder(top: Span, bottom: Span) -> Span:
    if bottom[0] < 1:
        return _ANYTHING
    first, last = _quotient(top, bottom)
    if first == last and isinstance(bottom[1], int):
        least, most = sorted((first * bottom[0], first * bottom[1]))
        return max(top[0] - most, 0), min(top[1] - least, bottom[1] - 1)
    return 0, bottom[1] - 1
