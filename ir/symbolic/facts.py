"""What holds wherever a node can run, and the simpler sizes that follow from it.

After seven strided convolutions a length is `(samples + 240)//320 - 1`. As an expression it can
be negative, so rules guard it with `max`. As the size of a tensor it cannot, which gives `samples`
a least value, and from there on the guards are needless.
"""

from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Expr, Substitution
from liverange.ir.symbolic.polynomial import Atom, atom, from_atom, lone_atom, memoised
from liverange.support.bisection import last_true

_HIGHEST_LEAST_VALUE = 1 << 20


class Facts:
    """Sizes that are not negative, and the least values of symbols that follow from them."""

    def __init__(self) -> None:
        self._least_values: dict[Atom, int] = {}
        self._guards: dict[Atom, Dim] = {}
        self._stated: set[Expr] = set()
        self._pending: list[Expr] = []
        self.are_assumed = False
        """Whether some rule's formula leaves out sizes at which its node runs."""

    def state(self, size: Dim) -> None:
        """Assume that `size >= 0`."""
        if isinstance(size, Expr) and size.low < 0 and size not in self._stated:
            self._stated.add(size)
            self._pending.append(size)

    def __bool__(self) -> bool:
        return bool(self._stated)

    def simplify(self, size: Dim) -> Dim:
        """A size that equals this one wherever the facts hold."""
        if not self._stated or not isinstance(size, Expr) or not _has_choice(size):
            return size
        while self._pending:  # Most facts are never needed, so they are worked out late.
            self._learn(self._pending.pop())
        bounds = frozenset(
            (s, self._least_values[s]) for s in size.symbols if s in self._least_values
        )
        return _with_least_values(Substitution({}, self._guards)(size), bounds)

    def _learn(self, size: Expr) -> None:
        guard = lone_atom(dims.maximum(size, 0))
        if guard is not None and guard.kind == "max" and guard.args == (size, 0):
            self._guards[guard] = size
        for symbol in size.symbols:
            if (least := _least_value(size, symbol)) > self._least_values.get(symbol, symbol.low):
                self._least_values[symbol] = least


def unless_empty(size: Dim, *axes: Dim) -> Dim:
    """A size that equals this one wherever none of the axes is 0."""
    facts = Facts()
    for axis in axes:
        facts.state(axis - 1)
    return facts.simplify(size)


@memoised
def _has_choice(size: Dim) -> bool:
    factors = (f for monomial, _ in size.terms for f in monomial) if isinstance(size, Expr) else ()
    return any(f.kind in ("min", "max") or any(map(_has_choice, f.args)) for f in factors)


def _within(symbol: Atom, low: int, high: float) -> Dim:
    return from_atom(atom("symbol", (), low, high, symbol.name, symbol.unknown))


@memoised
def _least_value(size: Expr, symbol: Atom) -> int:
    """A value of the symbol below which the size is proven to be negative."""
    low = int(symbol.low)

    def is_negative_below(end: int) -> bool:
        narrowed = Substitution({symbol.name: _within(symbol, low, end - 1)})(size)
        return bool(dims.less_equal(narrowed, -1))

    return last_true(is_negative_below, low, int(min(symbol.high, _HIGHEST_LEAST_VALUE)))


@memoised
def _with_least_values(size: Dim, bounds: frozenset[tuple[Atom, int]]) -> Dim:
    """Simplify with the symbols' ranges narrowed, and then restore the original symbols."""
    narrow = Substitution({s.name: _within(s, least, s.high) for s, least in bounds})
    widen = Substitution({s.name: from_atom(s) for s, _ in bounds})
    return min(size, widen(narrow(size)), key=lambda found: len(str(found)))
