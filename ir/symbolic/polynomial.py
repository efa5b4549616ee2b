"""How a symbolic size is stored: an interned polynomial over atoms, with its range.

Equal expressions are one object, so comparing and hashing cost nothing. `dims` has the algebra.
"""

from __future__ import annotations

import json
import keyword
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

from liverange.support.errors import LimitError

MAX_FACTOR_CHARS = 200_000
MAX_PRODUCT_TERMS = 20_000

Bound: TypeAlias = int | float  # A float is an infinity.
Span: TypeAlias = tuple[Bound, Bound]
Monomial: TypeAlias = tuple["Atom", ...]
Cause: TypeAlias = Literal["data", "length", "setting"]
"""A node's data decides a size, its formula is too long to keep, or the caller chooses it."""

_own_range = attrgetter("low", "high")
memoised = lru_cache(maxsize=1 << 16)
_interned: WeakValueDictionary[Any, Any] = WeakValueDictionary()


@dataclass(frozen=True, slots=True)
class Unknown:
    """Why a symbol is not one of the model's own dimensions: a node's rule could not tell it."""

    node: str
    op: str
    bound: Dim | None = None
    cause: Cause = "data"


class Atom:
    """A factor that is no polynomial: a symbol, or `//`, `%`, `min` or `max` of sizes."""

    __slots__ = (
        *("__weakref__", "args", "depth", "high", "kind"),
        *("low", "name", "symbols", "text", "unknown"),
    )

    kind: str
    name: str
    args: tuple[Dim, ...]
    unknown: Unknown | None
    low: Bound
    high: Bound
    text: str
    depth: int
    """How many atoms lie within each other here. A symbol has 0."""
    symbols: frozenset[Atom]

    def __reduce__(self) -> tuple[Any, ...]:
        return atom, (self.kind, self.args, self.low, self.high, self.name, self.unknown)

    def __repr__(self) -> str:
        return self.text


def atom(
    kind: str,
    args: tuple[Dim, ...],
    low: Bound,
    high: Bound,
    name: str = "",
    unknown: Unknown | None = None,
) -> Atom:
    key = (kind, args, low, high, name, unknown)
    made: Atom | None = _interned.get(key)
    if made is None:
        made = _interned[key] = Atom()
        made.kind, made.args, made.low, made.high, made.name, made.unknown = key
        made.text = _symbol_text(name) if kind == "symbol" else _call_text(kind, args)
        inner = [factor for arg in args for factor in factors_of(arg)]
        made.depth = 1 + max((factor.depth for factor in inner), default=-1)
        made.symbols = frozenset([made]) if kind == "symbol" else _symbols_in(inner)
    return made


class Expr:
    """A size that depends on symbols. It does arithmetic with integers and with its like."""

    __slots__ = ("__weakref__", "_text", "high", "low", "symbols", "terms")

    terms: tuple[tuple[Monomial, int], ...]
    low: Bound
    high: Bound
    symbols: frozenset[Atom]
    _text: str

    @property
    def text(self) -> str:
        """Most expressions are steps of a proof, and are never written out."""
        if not self._text:
            self._text = _sum_text(self.terms)
        return self._text

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other, 1)

    def __radd__(self, other: int) -> Dim:
        return _add(self, other, 1)

    def __sub__(self, other: Dim) -> Dim:
        return _add(self, other, -1)

    def __rsub__(self, other: int) -> Dim:
        return _add(other, self, -1)

    def __neg__(self) -> Dim:
        return _add(0, self, -1)

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other)

    def __rmul__(self, other: int) -> Dim:
        return _multiply(self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide("//", self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _divide("//", other, self)

    def __mod__(self, other: Dim) -> Dim:
        return _divide("%", self, other)

    def __rmod__(self, other: int) -> Dim:
        return _divide("%", other, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_terms, (dict(self.terms),)

    def __repr__(self) -> str:
        return self.text


Dim: TypeAlias = int | Expr


def terms_of(dim: Dim) -> Iterable[tuple[Monomial, int]]:
    return dim.terms if isinstance(dim, Expr) else [((), dim)] if dim else []


def from_terms(terms: Mapping[Monomial, int]) -> Dim:
    kept = tuple(sorted((term for term in terms.items() if term[1]), key=_term_order))
    if not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    made: Expr | None = _interned.get(kept)
    if made is None:
        made = _interned[kept] = Expr()
        made.terms, made._text = kept, ""
        made.low, made.high = sum_range(kept, _own_range)
        made.symbols = _symbols_in([factor for monomial, _ in kept for factor in monomial])
    return made


def rescaled(size: Expr, times: int, over: int = 1) -> Expr:
    """`size * times / over` for positive numbers, if that is exact. The terms keep their order."""
    kept = tuple([(monomial, value * times // over) for monomial, value in size.terms])
    made: Expr | None = _interned.get(kept)
    if made is None:
        made = _interned[kept] = Expr()
        made.terms, made._text, made.symbols = kept, "", size.symbols
        ends = (end if isinstance(end, float) else end * times // over for end in range_of(size))
        made.low, made.high = ends
    return made


def factors_of(dim: Dim) -> list[Atom]:
    return [factor for monomial, _ in terms_of(dim) for factor in monomial]


def _symbols_in(factors: list[Atom]) -> frozenset[Atom]:
    return frozenset().union(*[factor.symbols for factor in factors])


def total(dims: Iterable[Dim]) -> Dim:
    """As `sum`, in a time that follows the number of terms and not its square."""
    terms: dict[Monomial, int] = {}
    for dim in dims:
        for monomial, coefficient in terms_of(dim):
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return from_terms(terms)


def from_atom(factor: Atom) -> Dim:
    return from_terms({(factor,): 1})


def lone_atom(dim: Dim) -> Atom | None:
    """The atom, if this size is a single atom with coefficient 1."""
    if isinstance(dim, Expr) and len(dim.terms) == 1:
        monomial, coefficient = dim.terms[0]
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def range_of(dim: Dim) -> tuple[Bound, Bound]:
    return (dim.low, dim.high) if isinstance(dim, Expr) else (dim, dim)


@memoised
def _add(a: Dim, b: Dim, sign: int) -> Dim:
    terms = dict(terms_of(a))
    for monomial, coefficient in terms_of(b):
        terms[monomial] = terms.get(monomial, 0) + sign * coefficient
    return from_terms(terms)


@memoised
def _multiply(a: Expr, b: Dim) -> Dim:
    if isinstance(b, int) and b > 0:
        return a if b == 1 else rescaled(a, b)
    if isinstance(b, Expr) and len(a.terms) * len(b.terms) > MAX_PRODUCT_TERMS:
        raise TooLong
    terms: dict[Monomial, int] = {}
    for left, x in a.terms:
        for right, y in terms_of(b):
            monomial = tuple(sorted(left + right, key=_atom_order))
            terms[monomial] = terms.get(monomial, 0) + x * y
    return from_terms(terms)


def _divide(kind: str, a: Dim, b: Dim) -> Dim:
    from liverange.ir.symbolic import dims  # The simplifier is built on this module.

    return dims.floor_divide(a, b) if kind == "//" else dims.modulo(a, b)


def _atom_order(factor: Atom) -> tuple[str, Bound, Bound]:
    return factor.text, factor.low, factor.high


def _term_order(term: tuple[Monomial, int]) -> tuple[int, list[tuple[str, Bound, Bound]]]:
    """Highest degree first. This is a monomial order, which long division relies on."""
    return -len(term[0]), [_atom_order(factor) for factor in term[0]]


def _times(a: Bound, b: Bound) -> Bound:
    if not a or not b:
        return 0
    if isinstance(a, float) or isinstance(b, float):
        return math.inf if (a > 0) == (b > 0) else -math.inf
    return a * b


def _plus(a: Bound, b: Bound) -> Bound:
    return a if isinstance(a, float) else b if isinstance(b, float) else a + b


def sum_range(terms: Iterable[tuple[Monomial, int]], of: Callable[[Atom], Span]) -> Span:
    """The range of a polynomial, from those of its factors."""
    total_low: Bound = 0
    total_high: Bound = 0
    for monomial, coefficient in terms:
        low: Bound = coefficient
        high: Bound = coefficient
        for factor in monomial:
            least, most = of(factor)
            if least >= 0:
                low = _times(low, least if low >= 0 else most)
                high = _times(high, most if high >= 0 else least)
            else:
                ends = [_times(a, b) for a in (low, high) for b in (least, most)]
                low, high = min(ends), max(ends)
        total_low, total_high = _plus(total_low, low), _plus(total_high, high)
    return total_low, total_high


def _symbol_text(name: str) -> str:
    plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    if plain and name not in ("min", "max", "dims"):
        return name
    return f"dims[{json.dumps(name, ensure_ascii=False)}]"


def _call_text(kind: str, args: tuple[Dim, ...]) -> str:
    if kind in ("min", "max"):
        return f"{kind}({', '.join(map(str, args))})"
    left, right = (str(arg) if str(arg).isalnum() else _grouped(arg) for arg in args)
    return f"({left}{kind}{right})"


def _grouped(dim: Dim) -> str:
    alone = lone_atom(dim)
    return alone.text if alone else f"({dim})"


def _sum_text(terms: tuple[tuple[Monomial, int], ...]) -> str:
    parts = []
    for monomial, coefficient in terms:
        number = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
        parts += [
            " - " if coefficient < 0 else " + ",
            "*".join(number + [a.text for a in monomial]),
        ]
    parts[0] = "-" if terms[0][1] < 0 else ""
    return "".join(parts)


class TooLong(LimitError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            f"a symbolic size grew past the limit of {MAX_FACTOR_CHARS:,} characters or "
            f"{MAX_PRODUCT_TERMS:,} terms. Give the inputs' shapes with --input NAME=2x3x224x224."
        )
