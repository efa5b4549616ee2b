"""The largest value of a dimension that fits a budget and that the shapes allow.

Neither is monotonic. A resize to a shortest side needs most at a height of 1, and a reshape to a
square runs only at 1, 4, 9 and so on. So the search works down from 2^62, skips the ranges that
`PeakBounds` rules out, and tries what is left. The first value that fits is the answer, with a
proof. Where that takes too long it bisects, and says that a larger value may fit.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from liverange.analysis.analyzer import Analyzer, unknown_counts
from liverange.analysis.binding import Binding, Dims, dim_flags
from liverange.analysis.interval_bounds import LARGEST_TRIED as LARGEST_TRIED
from liverange.analysis.interval_bounds import PeakBounds, halves
from liverange.analysis.orders import SIZED_ORDERS
from liverange.analysis.position_tables import overruns
from liverange.analysis.retracing import Retracing
from liverange.analysis.rounding import ShapeCheck, needs_concrete_shapes
from liverange.analysis.usage import MAX_SIZE_BITS
from liverange.ir.graph import Constraint
from liverange.ir.symbolic.dims import Dim, symbols_of
from liverange.ir.symbolic.polynomial import terms_of
from liverange.support.bisection import bisect_last
from liverange.support.errors import ShapeError, UsageError

_PROBE_EFFORT = 0.1
"""The share of the time limit for the best order at each value tried, of which there are many."""
_WORK_TO_FIND, _WORK_TO_PROVE = 12_000_000, 3_000_000
"""In about microseconds, but counted, so that the answer is the same on any machine."""
_NODE_COST, _TRIAL_COST = 150, 200
_NO_LIMIT = 1 << MAX_SIZE_BITS
_NEARBY = 32
_FLOAT32_SLACK = 2**-20


class Found(NamedTuple):
    value: int | None
    """0 if none fits, and None if memory sets no limit."""
    is_certain: bool
    """Whether every larger value has been ruled out."""


def search_largest(analyzers: Sequence[Analyzer], dims: Dims, name: str, budget: int) -> Found:
    """The value at which every graph still fits."""
    analyzers[0].expect_dimensions([name])
    if analyzers[0].graph.traced:
        return Found(*Retracing(analyzers[0], dims, name).largest(budget))
    found = (_Search(analyzer, dims, name, budget).run() for analyzer in analyzers)
    limited = [each for each in found if each.value is not None]
    return min(limited, key=lambda f: (f.value, not f.is_certain), default=Found(None, True))


def largest_fitting(
    analyzers: Sequence[Analyzer], dims: Dims, name: str, budget: int
) -> int | None:
    """The value alone: 0 if none fits, None if memory sets no limit."""
    return search_largest(analyzers, dims, name, budget).value


def largest_running(
    analyzer: Analyzer,
    dims: Dims,
    name: str,
    most: int,
    runs: Callable[[Dims], bool],
    parts: int = 0,
) -> int:
    """A value that `runs` while the next that the shapes allow does not, or 0.

    The live tensors fit up to `most`, and an allocator seldom costs a third, so the search comes
    from above. With `parts`, it stops within one of so many of the value.
    """
    search: Retracing | _Search = (
        Retracing(analyzer, dims, name)
        if analyzer.graph.traced
        else _Search(analyzer, dims, name, _NO_LIMIT)
    )
    least = search.least

    def holds(value: int) -> bool:
        allowed = search.last_allowed(value)
        return not allowed or runs({**dims, name: allowed})

    low, high, step = most, most, max(most // 16, 1)
    while low >= least and not holds(low):
        low, high, step = max(low - step, least - 1), low - 1, 2 * step
    found = bisect_last(holds, low, high, lambda low, _: low // parts if parts else 0)
    return search.last_allowed(found)


def largest_safe(
    analyzer: Analyzer, dims: Dims, name: str, most: int, runs: Callable[[Dims], bool]
) -> int:
    """As `largest_running`, where a smaller value may fail, and whoever runs this one runs those.

    An arena that doubles is lucky at some sizes, but never by more than it holds. So values down
    to a third are tried, and all of them if they are few.
    """
    value = largest_running(analyzer, dims, name, most, runs)
    for lower in range(value // 3 + 1, value, value // _NEARBY + 1):
        at = {**dims, name: lower}
        try:
            fails = not analyzer.binding(at).violation() and not runs(at)
        except UsageError:  # A tied dimension is out of range here.
            continue
        if fails:
            return largest_safe(analyzer, dims, name, lower, runs)
    return value


def blocking_rule(analyzers: Sequence[Analyzer], dims: Dims, budget: int) -> Constraint | None:
    """What forbids these dimensions, if memory does not."""
    try:
        usages = [analyzer.unchecked(dims) for analyzer in analyzers if not analyzer.graph.traced]
    except UsageError:
        return None
    rule = next(filter(None, (usage.binding.violation() for usage in usages)), None)
    for node, rows, _ in () if rule or not usages else overruns(usages[0].binding):
        rule = Constraint((), f"its table has {rows:,} positions", node)
    return rule if rule and all((usage.quick_peak() or 0) <= budget for usage in usages) else None


class _OutOfWork(Exception):
    pass


class _Search:
    def __init__(self, analyzer: Analyzer, dims: Dims, name: str, budget: int) -> None:
        name = analyzer.own_name(name)
        self.analyzer, self.dims, self.name, self.budget = analyzer, dims, name, budget
        usage = analyzer.leaving_open(dims, name)
        if usage.binding.open:
            flags = dim_flags(usage.binding.open)
            raise UsageError(
                f"the largest {name} depends on the other dimensions. Give them: {flags}"
            )
        self.bounds, symbol = PeakBounds(usage), analyzer.graph.symbols[name]
        self.least, self.most = max(int(symbol.low), 1), int(min(symbol.high, LARGEST_TRIED))
        self.is_sized = analyzer.order in SIZED_ORDERS
        self.tried: dict[int, bool | None] = {}
        """Whether each value fits, or None if it cannot run."""
        self.needs_numbers = False
        """Whether a trial has settled sizes that the formula leaves open."""
        self.work, self.reserve = _WORK_TO_FIND, 0

    def run(self) -> Found:
        value = self._find()
        if value > LARGEST_TRIED - LARGEST_TRIED // 2**20:
            return Found(None, True)
        if self.is_sized:  # A search for an order is too dear to repeat at every value.
            sizes = {buffer.size for buffer in self.bounds.usage.trace.buffers}
            rises = all(_rises(self.bounds.binding.substitute(size)) for size in sizes)
            if rises and not self.needs_numbers and self.work > self.reserve:
                return Found(value, True)
        return self._prove(value)

    def last_allowed(self, value: int) -> int:
        """The highest value up to this one at which the shapes agree, or 0."""
        self.work = _WORK_TO_FIND
        return self._last_running((), self.least, value)

    def _find(self) -> int:
        """A value that fits: the largest, unless the formula is too loose to show the way."""
        bounds = self.bounds
        if bounds.binding.accuracy == "upper_bound":  # Numbers may take the place of the bounds.
            self._last_running(bounds.tensors, self.least, self.most)
        is_loose = self.is_sized or self.needs_numbers
        lower_bound = bounds.tensors if is_loose else bounds.formula
        top = self._last_running(lower_bound, self.least, self.most)
        if self.needs_numbers and not is_loose:
            lower_bound = bounds.tensors
            top = self._last_running(lower_bound, self.least, self.most)
        if self.tried.get(top) or (not top and self.work > self.reserve):
            return top
        return self._bisect(lower_bound, (top or min(self.tried, default=self.most)) - 1)

    def _bisect(self, lower_bound: Sequence[Dim], high: int) -> int:
        """From above, by halves, so that a peak which is high at the start does not mislead."""
        best = low = 0
        while low < high and high >= self.least:
            middle = (low + high + 1) // 2
            value = self._last_running(
                lower_bound, max(low + 1 if best else middle // 2, self.least), middle
            )
            if self.tried.get(value):
                best, low = value, middle
            elif value:
                high = value - 1
            else:
                low, high = (middle, high) if best else (low, middle - 1)
        return best

    def _last_running(self, lower_bound: Sequence[Dim], low: int, high: int) -> int:
        """The highest value not ruled out that runs, or 0. It may take a share of the work left."""
        self.work = max(self.work, _WORK_TO_FIND // 100)
        self.reserve = self.work * 3 // 4
        with suppress(_OutOfWork):
            for value in self._candidates(lower_bound, low, high, self.budget):
                work = self.work
                if self._fits(value) is not None:
                    self.work = work  # There are few of these, and they are never cut short.
                    return value
        return 0

    def _prove(self, value: int) -> Found:
        bounds, rounding = self.bounds, self.bounds.rounding
        lower_bound = bounds.tensors if self.is_sized or self.needs_numbers else bounds.formula
        rounds = rounding.is_narrow or rounding.is_inexact
        axes = symbols_of(map(bounds.binding.substitute, rounding.axes))
        trusts_rules = not (rounds and (self.name in axes or not value))
        room = self.budget + int(self.budget * self._slack(value))
        self.work, self.reserve = _WORK_TO_PROVE, 0
        low = max(value + 1, self.least)
        with suppress(_OutOfWork):
            lower_bound = [] if rounding.is_narrow else lower_bound
            larger = self._candidates(lower_bound, low, self.most, room, trusts_rules)
            return Found(next(filter(self._fits, larger), value), True)
        return Found(self._past_dips(value), False)

    def _past_dips(self, value: int) -> int:
        """Padding and rounding make a peak dip a little, so look just beyond the value too."""
        self.work, tried = _WORK_TO_PROVE, max(value, self.least - 1)
        while self.work > 0 and tried < min(value + _NEARBY, self.most):
            tried += 1
            value = tried if self._fits(tried) else value
        return value

    def _slack(self, value: int) -> float:
        """By what share the formula may be too high, with each rounded axis one element long."""
        rounding = self.bounds.rounding
        if not rounding.is_inexact:
            return _FLOAT32_SLACK if rounding.sizing else 0
        binding = self.bounds.binding
        at = Binding(binding.graph, {self.name: max(value, self.least)}).substitute
        sizes = (at(binding.substitute(axis)) for axis in rounding.axes)
        return sum(1 / max(size - 1, 1) for size in sizes if isinstance(size, int))

    def _candidates(
        self, lower_bound: Sequence[Dim], low: int, high: int, room: int, trusts_rules: bool = True
    ) -> Iterator[int]:
        """The values that are not ruled out, from the top."""
        pending, cost = [(low, high)] if low <= high else [], self.bounds.cost(lower_bound)
        while pending:
            if self.work <= self.reserve:
                raise _OutOfWork
            self.work -= cost
            low, high = pending.pop()
            if self.bounds.rules_out({self.name: (low, high)}, lower_bound, room, trusts_rules):
                continue
            if low == high:
                yield low
            else:
                pending += halves(low, high)

    def _fits(self, value: int) -> bool | None:
        if value not in self.tried:
            self.tried[value] = None
            with suppress(ShapeError, UsageError):  # The second: a tie is out of its range.
                self.tried[value] = self._try({**self.dims, self.name: value})
        return self.tried[value]

    def _try(self, dims: Dims) -> bool | None:
        binding = self.analyzer.binding(dims)
        graph, rounding = binding.graph, needs_concrete_shapes(binding.graph)
        self.work -= _TRIAL_COST + _NODE_COST * len(rounding.nodes) + len(graph.types)
        outcome = rounding.replay(binding) if binding.assumptions_hold else ShapeCheck.DIFFERENT
        if outcome is ShapeCheck.REFUSED or (outcome is ShapeCheck.SAME and binding.violation()):
            self.needs_numbers |= outcome is ShapeCheck.REFUSED and binding.accuracy != "exact"
            return None
        if outcome is not ShapeCheck.SAME or binding.accuracy != "exact":
            self.work -= _NODE_COST * (10 + len(graph.nodes) + len(graph.resident))
        if self.is_sized:
            self.work -= _WORK_TO_PROVE // 8
        usage = self.analyzer.usage(dims, _PROBE_EFFORT)
        is_same = usage.binding.graph is graph
        self.needs_numbers |= not is_same and unknown_counts(usage.binding) < unknown_counts(
            binding
        )
        peak = usage.quick_peak() if is_same and not self.is_sized else usage.peak
        return (peak or 0) <= self.budget


def _rises(size: Dim) -> bool:
    """Whether it plainly never falls as its symbols grow."""
    for monomial, coefficient in terms_of(size):
        for factor in monomial:
            args = factor.args if factor.kind != "//" else factor.args[:1]
            is_plain = factor.kind != "%" and (
                args == factor.args or isinstance(factor.args[1], int)
            )
            if coefficient < 0 or (factor.low < 0 and monomial[1:]) or not is_plain:
                return False
            if not all(map(_rises, args)):
                return False
    return True
