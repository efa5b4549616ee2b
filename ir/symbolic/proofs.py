"""Proofs that a symbolic size is never negative. A failed proof says nothing."""

from liverange.ir.symbolic.polynomial import (
    Atom,
    Dim,
    Expr,
    Monomial,
    factors_of,
    from_terms,
    memoised,
    range_of,
)

_MAX_DEPTH = 8
_MAX_TERMS = 48
_MAX_STEPS = 200
"""A `max` of thirty sizes branches thirty ways at each depth, so steps are limited too."""


@memoised
def never_negative(dim: Dim) -> bool:
    plain = _by_range(dim)
    return _Proof().holds(dim, _MAX_DEPTH) if plain is None else plain


@memoised
def _by_range(dim: Dim) -> bool | None:
    """The answer from the range alone, or None if that does not decide it."""
    low, high = range_of(dim)
    if low >= 0 or high < 0 or not isinstance(dim, Expr):
        return low >= 0
    if len(dim.terms) > _MAX_TERMS or any(sample(dim, point) < 0 for point in range(3)):
        return False
    return _positive_once_shifted(dim) or None


@memoised
def sample(dim: Dim, point: int) -> int:
    """The value at one of three points of the symbols' ranges. Most false claims fail here."""
    if not isinstance(dim, Expr):
        return dim
    total = 0
    for monomial, value in dim.terms:
        for factor in monomial:
            value *= _sample_atom(factor, point)
        total += value
    return total


@memoised
def _sample_atom(factor: Atom, point: int) -> int:
    if factor.kind == "symbol":
        spread = (0, 2 + sum(map(ord, factor.name)) % 61, 10**6 + 3)[point]
        return int(min(factor.low + (0 if factor.unknown else spread), factor.high))
    values = [sample(arg, point) for arg in factor.args]
    if factor.kind in ("min", "max"):
        return min(values) if factor.kind == "min" else max(values)
    return divmod(values[0], values[1] or 1)[factor.kind == "%"]


def _positive_once_shifted(dim: Expr) -> bool:
    """Write each atom as its least value plus a rest; then no coefficient may be negative."""
    shifted: dict[Monomial, int] = {}
    for monomial, coefficient in dim.terms:
        if len(monomial) > 8 or any(isinstance(factor.low, float) for factor in monomial):
            return False
        parts: list[tuple[Monomial, int]] = [((), coefficient)]
        for factor in monomial:
            least = [(rest, value * int(factor.low)) for rest, value in parts if factor.low]
            parts = [((*rest, factor), value) for rest, value in parts] + least
        for rest, value in parts:
            shifted[rest] = shifted.get(rest, 0) + value
    return all(value >= 0 for value in shifted.values())


class _Proof:
    def __init__(self) -> None:
        self.known: dict[tuple[Dim, int], bool] = {}

    def holds(self, dim: Dim, depth: int) -> bool:
        if (dim, depth) not in self.known:
            self.known[dim, depth] = False
            self.known[dim, depth] = self._look(dim, depth)
        return self.known[dim, depth]

    def _look(self, dim: Dim, depth: int) -> bool:
        plain = _by_range(dim)
        if plain is not None or not isinstance(dim, Expr):
            return bool(plain)
        loose = [factor for factor in factors_of(dim) if factor.args or factor.unknown]
        if not loose or not depth or len(self.known) > _MAX_STEPS:
            return False
        return self._holds_without(dim, max(loose, key=lambda a: len(a.text)), depth - 1)

    def _holds_without(self, dim: Expr, factor: Atom, depth: int) -> bool:
        """Write `dim` as `slope * factor + rest`, and put bounds in the factor's place."""
        slope, rest = _split(dim, factor)

        def holds_at(value: Dim) -> bool:
            return len(self.known) <= _MAX_STEPS and self.holds(slope * value + rest, depth)

        rising = self.holds(slope, depth)
        if not rising and not self.holds(-slope, depth):
            return factor.kind in ("min", "max") and all(map(holds_at, factor.args))
        end = factor.low if rising else factor.high
        if isinstance(end, int) and holds_at(end):
            return True
        if factor.kind in ("min", "max"):
            one_is_enough = rising == (factor.kind == "max")
            return (any if one_is_enough else all)(map(holds_at, factor.args))
        if factor.unknown:
            return (
                not rising and factor.unknown.bound is not None and holds_at(factor.unknown.bound)
            )
        top, divisor = factor.args
        if factor.kind == "%" or not isinstance(divisor, int):
            return (
                not rising and range_of(top)[0] >= 0 and range_of(divisor)[0] >= 1 and holds_at(top)
            )
        # Scaled by the divisor, an integer above -divisor is not negative.
        scaled = top - (divisor - 1) if rising else top
        return self.holds(slope * scaled + rest * divisor + (divisor - 1), depth)


def _split(dim: Expr, factor: Atom) -> tuple[Dim, Dim]:
    slope: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, coefficient in dim.terms:
        if factor in monomial:
            at = monomial.index(factor)
            slope[monomial[:at] + monomial[at + 1 :]] = coefficient
        else:
            rest[monomial] = coefficient
    return from_terms(slope), from_terms(rest)
