"""Symbolic sizes. A `Dim` is an `int` or an `Expr`, and `+ - * // %` work on both.

    >>> batch, seq = symbol("batch"), symbol("seq")
    >>> (batch * seq * 768) // (batch * 12)
    64*seq
    >>> less_equal(minimum(seq, 512), seq), less_equal(seq, 512)
    (True, None)

`==` asks whether two sizes are the same expression. `equal` and `less_equal` ask about their
values, and answer True, False, or None for "it depends".
"""

import math
import re
import zlib
from collections.abc import Iterable, Mapping

from liverange.ir.symbolic.polynomial import (
    MAX_FACTOR_CHARS,
    Atom,
    Bound,
    Dim,
    Expr,
    Monomial,
    TooLong,
    Unknown,
    atom,
    from_atom,
    from_terms,
    lone_atom,
    memoised,
    range_of,
    rescaled,
    terms_of,
    total,
)
from liverange.ir.symbolic.proofs import never_negative, sample

__all__ = [
    "Dim",
    "Expr",
    "Shape",
    "Substitution",
    "Unknown",
    "cancelled",
    "ceil_divide",
    "choice",
    "equal",
    "exact_quotient",
    "is_equal",
    "is_less",
    "less_equal",
    "maximum",
    "minimum",
    "name_after",
    "product",
    "select",
    "symbol",
    "symbols_of",
    "total",
]

Shape = tuple[Dim, ...]

_LONGEST_STEM, _KEPT_END = 48, 23
_MOST_COMPARED = 32
_LONGEST_COMPARED = 500
"""After a substitution, a longer `min` or `max` is not simplified again: it takes too long."""


def symbol(name: str, low: int = 1, high: int | None = None, unknown: Unknown | None = None) -> Dim:
    """A named size from `low` to `high`."""
    return from_atom(atom("symbol", (), low, math.inf if high is None else high, name, unknown))


def name_after(owner: str, label: str, otherwise: str = "tensor") -> str:
    """A name to type for a size of a node or a tensor, such as `NonZero_4_size`.

    Of a long name it keeps the end, and a checksum to tell it from others that end alike.
    """
    stem = re.sub(r"\W+", "_", owner).strip("_") or otherwise
    if len(stem) > _LONGEST_STEM:
        end = stem[-_KEPT_END:]
        stem = f"{re.sub(r'^[^_]*_[0-9_]*', '', end) or end}_{zlib.crc32(stem.encode()):08x}"
    return f"{stem}_{label}"


def symbols_of(dims: Iterable[Dim]) -> dict[str, Atom]:
    """The symbols in these sizes by name, in order of first appearance."""
    found: dict[str, Atom] = {}
    for dim in dict.fromkeys(dims):
        if isinstance(dim, Expr):
            found.update((a.name, a) for a in sorted(dim.symbols, key=lambda a: a.name))
    return found


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def less_equal(a: Dim, b: Dim) -> bool | None:
    if never_negative(b - a):
        return True
    return False if never_negative(a - b - 1) else None


def equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    if sample(a, 0) == sample(b, 0) and sample(a, 1) != sample(b, 1):
        return None
    below, above = less_equal(a, b), less_equal(b, a)
    return False if below is False or above is False else below and above


def is_less(a: Dim, b: Dim) -> Dim:
    """1 where `a < b` and 0 elsewhere, as a size."""
    return minimum(maximum(b - a, 0), 1)


def is_equal(a: Dim, b: Dim) -> Dim:
    """1 where `a == b` and 0 elsewhere, as a size."""
    return 1 - is_less(a, b) - is_less(b, a)


def select(condition: Dim, then: Dim, otherwise: Dim) -> Dim:
    """`then` where the condition is 1, `otherwise` where it is 0."""
    for chosen, base, change in (
        (condition, otherwise, then - otherwise),
        (1 - condition, then, otherwise - then),
    ):
        ramp = _as_ramp(chosen, change)
        if ramp is not None:
            return base + ramp
    return otherwise + condition * (then - otherwise)


def _as_ramp(condition: Dim, change: Dim) -> Dim | None:
    """`condition * change` as a `max`, where the condition compares what the change is made of."""
    step = lone_atom(condition)
    if step is None or step.kind != "min" or step.args[1:] != (1,):
        return None
    gap = excess = step.args[0]  # It is never negative, and the condition is `gap > 0`.
    if (inner := lone_atom(excess)) and inner.kind == "max" and inner.args[1:] == (0,):
        gap = inner.args[0]
    if excess != gap and exact_quotient(_in_ramps(change), _in_ramps(excess)) is not None:
        return change  # It is 0 anyway where the condition is.
    for part in (gap, gap - 1):
        if (slope := exact_quotient(change, part)) is not None:
            return slope * maximum(part, 0)
    return None


def cancelled(size: Dim) -> Dim:
    """The size without `min` and `max` terms that cancel, as in `min(n, 4) + max(n - 4, 0)`."""
    return min(size, _in_ramps(size), key=lambda found: len(str(found)))


@memoised
def _in_ramps(size: Dim) -> Dim:
    """A canonical form, with each `min` or `max` of two written through `max(gap, 0)`."""
    ramps: dict[Atom, Dim] = {}
    for factor in (factor for monomial, _ in terms_of(size) for factor in monomial):
        if factor.kind in ("min", "max") and len(factor.args) == 2:
            a, b = factor.args
            a, b = (a, b) if next(iter(terms_of(a - b)))[1] > 0 else (b, a)
            ramp = maximum(a - b, 0)
            ramps[factor] = b + ramp if factor.kind == "max" else a - ramp
    return Substitution({}, ramps)(size) if ramps else size


def minimum(*dims: Dim) -> Dim:
    return _extreme("min", dims)


def maximum(*dims: Dim) -> Dim:
    return _extreme("max", dims)


@memoised
def _extreme(kind: str, dims: tuple[Dim, ...]) -> Dim:
    def covers(a: Dim, b: Dim) -> bool:
        high, low = (a, b) if kind == "max" else (b, a)
        if _are_unrelated(high, low):
            return range_of(high)[0] >= range_of(low)[1]
        return never_negative(high - low)

    kept: list[Dim] = []
    for dim in dims:
        # The operands of one `min` or `max` have been compared already.
        new = [arg for arg in _options(kind, dim) if not any(covers(old, arg) for old in kept)]
        kept = [old for old in kept if not any(covers(arg, old) for arg in new)] + new
    return _limited(choice(kind, kept))


def _are_unrelated(a: Dim, b: Dim) -> bool:
    """Two of the model's own dimensions, of which only the ranges say anything."""
    x, y = lone_atom(a), lone_atom(b)
    return bool(x and y and x is not y and not (x.args or y.args or x.unknown or y.unknown))


def choice(kind: str, options: Iterable[Dim]) -> Dim:
    """The `min` or the `max` of these sizes as they are, with no attempt to drop one."""
    args = tuple(sorted(set(options), key=lambda arg: (isinstance(arg, int), str(arg))))
    if len(args) == 1:
        return args[0]
    pick = max if kind == "max" else min
    lows, highs = zip(*map(range_of, args))
    if isinstance(args[0], int):
        return pick(lows)  # type: ignore[no-any-return]
    return from_atom(atom(kind, args, pick(lows), pick(highs)))


def _options(kind: str, dim: Dim) -> Iterable[Dim]:
    """The operands of a `min` or `max`: `n - 2` and `-1` for `max(n - 1, 0) - 1`."""
    if isinstance(dim, int):
        return (dim,)
    shift = 0 if dim.terms[-1][0] else dim.terms[-1][1]
    inner = lone_atom(dim - shift if shift and len(dim.terms) == 2 else dim)
    if inner is None or inner.kind != kind:
        return (dim,)
    return [arg + shift for arg in inner.args] if shift else inner.args


def _limited(size: Dim) -> Dim:
    """Enforce the length limit. A factor may contain another twice, and so double each time."""
    if (factor := lone_atom(size)) and len(factor.text) > MAX_FACTOR_CHARS:
        raise TooLong
    return size


def ceil_divide(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded up, for a positive `b`."""
    exact = exact_quotient(a, b)
    return (a + b - 1) // b if exact is None else exact


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b` if the polynomials divide without remainder."""
    if b == 0:
        raise ZeroDivisionError("division by zero")
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    if isinstance(a, Expr) and isinstance(b, int) and b > 0:
        return None if any(value % b for _, value in a.terms) else rescaled(a, 1, b)
    lead, lead_coefficient = next(iter(terms_of(b)))
    quotient: Dim = 0
    while a != 0:
        monomial, coefficient = next(iter(terms_of(a)))
        rest = _without(monomial, lead)
        if rest is None or coefficient % lead_coefficient:
            return None
        step = from_terms({rest: coefficient // lead_coefficient})
        quotient, a = quotient + step, a - step * b
    return quotient


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


@memoised
def floor_divide(a: Dim, b: Dim) -> Dim:
    exact = exact_quotient(a, b)
    if exact is not None:
        return exact
    if isinstance(b, int):
        return _divide_by_number(a, b) if b > 0 else _divide_by_number(-a, -b)
    a, b = _cancel(a, b)
    if isinstance(b, int):
        return a // b
    low, high = range_of(a)
    # A divisor of 0 comes only from an empty tensor, and must not break a formula.
    if not never_negative(b):
        return _limited(from_atom(atom("//", (a, b + is_equal(b, 0)), -math.inf, math.inf)))
    if low >= 0 and never_negative(b - a - 1):
        return 0
    if high < 0 and never_negative(maximum(b, 1) + a):
        return -1
    return _limited(from_atom(atom("//", (a, maximum(b, 1)), min(low, 0), max(high, 0))))


def _cancel(a: Dim, b: Expr) -> tuple[Dim, Dim]:
    """Take the factors that all terms share out of a fraction."""
    terms = [*terms_of(a), *b.terms]
    shared: Monomial = ()
    for factor in b.terms[0][0]:
        if all(_without(monomial, (*shared, factor)) is not None for monomial, _ in terms):
            shared = (*shared, factor)
    common = from_terms({shared: math.gcd(*(coefficient for _, coefficient in terms))})
    return exact_quotient(a, common) or 0, exact_quotient(b, common) or 1


def _multiples(a: Dim, divisor: int) -> tuple[Dim, Dim]:
    """`whole` and `rest` such that `a == divisor * whole + rest`."""
    whole = from_terms({m: c // divisor for m, c in terms_of(a) if not m or c % divisor == 0})
    return whole, a - whole * divisor


def _divide_by_number(a: Dim, divisor: int) -> Dim:
    whole, rest = _multiples(a, divisor)
    if isinstance(rest, int):
        return whole
    if rest.terms[0][1] < 0:  # Rounding up has one form, however an exporter spells it.
        return whole - (divisor - 1 - rest) // divisor
    common = math.gcd(divisor, *(c for monomial, c in rest.terms if monomial))
    if common > 1:
        return whole + from_terms({m: c // common for m, c in rest.terms}) // (divisor // common)
    for monomial, coefficient in rest.terms:
        if coefficient == 1 and len(monomial) == 1 and monomial[0].kind == "//":
            top, inner = monomial[0].args
            # Nested divisions, as from consecutive strided layers, merge into one.
            if isinstance(inner, int):
                return whole + (top + (rest - from_atom(monomial[0])) * inner) // (inner * divisor)
    low, high = (_floor_bound(end, divisor) for end in range_of(rest))
    return whole + (int(low) if low == high else from_atom(atom("//", (rest, divisor), low, high)))


def _floor_bound(end: Bound, divisor: int) -> Bound:
    return end if isinstance(end, float) else end // divisor


@memoised
def modulo(a: Dim, b: Dim) -> Dim:
    if exact_quotient(a, b) is not None:
        return 0
    low, high = range_of(b)
    if low < 1:
        return a - b * (a // b)
    rest = _multiples(a, b)[1] if isinstance(b, int) else a
    if never_negative(rest) and never_negative(b - rest - 1):
        return rest
    return from_atom(atom("%", (rest, b), 0, high - 1))


class Substitution:
    """Substitutes numbers or other sizes for named symbols, and caches the results."""

    def __init__(self, values: Mapping[str, Dim], atoms: Mapping[Atom, Dim] | None = None) -> None:
        self.values = values
        self._known: dict[Expr | Atom, Dim] = dict(atoms.items()) if atoms else {}

    def __call__(self, dim: Dim) -> Dim:
        if isinstance(dim, int):
            return dim
        result = self._known.get(dim)
        if result is None:
            number, others = 0, []
            for monomial, coefficient in dim.terms:
                term = product(map(self._atom, monomial)) * coefficient
                if isinstance(term, int):
                    number += term
                else:
                    others.append(term)
            result = self._known[dim] = total([*others, number]) if others else number
        return result

    def _atom(self, factor: Atom) -> Dim:
        if factor.kind == "symbol":
            return self.values[factor.name] if factor.name in self.values else from_atom(factor)
        if factor not in self._known:
            args = tuple([self(arg) for arg in factor.args])
            is_same = args == factor.args
            self._known[factor] = from_atom(factor) if is_same else _apply(factor.kind, args)
        return self._known[factor]


def _apply(kind: str, args: tuple[Dim, ...]) -> Dim:
    if kind in ("min", "max"):
        numbers = [arg for arg in args if isinstance(arg, int)]
        if len(numbers) == len(args):
            return min(numbers) if kind == "min" else max(numbers)
        is_short = len(args) <= _MOST_COMPARED and all(
            len(str(a)) <= _LONGEST_COMPARED for a in args
        )
        return _extreme(kind, args) if is_short else choice(kind, args)
    return args[0] // args[1] if kind == "//" else args[0] % args[1]
