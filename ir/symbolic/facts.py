"""What holds wherever a node can run, and the simpler sizes that follow from it.

After seven strided convolutions a length is `(samples + 240)//320 - 1`. As an expression it can
be negative, so rules guard it with `max`. As the size of a tensor it cannot, which gives `samples`
a least value, and from there on the guards are needless.
"""

from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Expr, Substitution
from liverange.ir.symbolic.polynomial import Atom, atom, from_atom, lone_atom, memoised

_HIGHEST_FLOOR = 1 << 20


class Facts:
    """Sizes that are not negative, and the least values of symbols that follow from them."""

    def __init__(self) -> None:
        self._floors: dict[Atom, int] = {}
        self._guards: dict[Atom, Dim] = {}
        self._stated: set[Expr] = set()
        self._pending: list[Expr] = []
        self.are_assumed = False
        """Whether some rule's formula leaves out sizes at which its node runs."""

    def state(self, size: Dim) -> None:
        """Take it that `size >= 0`."""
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
        floors = frozenset((s, self._floors[s]) for s in size.symbols if s in self._floors)
        return _from_floors(Substitution({}, self._guards)(size), floors)

    def _learn(self, size: Expr) -> None:
        guard = lone_atom(dims.maximum(size, 0))
        if guard is not None and guard.kind == "max" and guard.args == (size, 0):
            self._guards[guard] = size
        for symbol in size.symbols:
            if (floor := _floor(size, symbol)) > self._floors.get(symbol, symbol.low):
                self._floors[symbol] = floor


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
def _floor(size: Expr, symbol: Atom) -> int:
    """A value of the symbol below which the size is proven to be negative."""
    low = int(symbol.low)

    def is_short_below(end: int) -> bool:
        narrowed = Substitution({symbol.name: _within(symbol, low, end - 1)})(size)
        return end <= min(symbol.high, _HIGHEST_FLOOR) and bool(dims.less_equal(narrowed, -1))

    floor, step = low, 1
    while is_short_below(floor + step):
        floor, step = floor + step, step * 2
    while step := step // 2:
        floor += step * is_short_below(floor + step)
    return floor


@memoised
def _from_floors(size: Dim, floors: frozenset[tuple[Atom, int]]) -> Dim:
    """Narrowed symbols let the algebra decide more. The result has the symbols as they were."""
    narrow = Substitution({s.name: _within(s, floor, s.high) for s, floor in floors})
    widen = Substitution({s.name: from_atom(s) for s, _ in floors})
    return min(size, widen(narrow(size)), key=lambda found: len(str(found)))
