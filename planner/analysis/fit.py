"""The largest value of a dimension that fits a budget and that the shapes allow."""

from collections.abc import Callable, Sequence

from liverange.analysis.analyzer import Analyzer
from liverange.analysis.binding import Binding, Dims, dim_flags
from liverange.analysis.orders import SIZED_ORDERS
from liverange.analysis.rounding import scales_in_floats
from liverange.ir.dims import Dim
from liverange.ir.errors import ShapeError, UsageError
from liverange.ir.graph import Constraint

LARGEST_TRIED = 2**62
_LONGEST_STRIDE = 4096
"""Allowed values, such as the multiples of a window, are looked for this far apart."""
_NEARBY = 32
_PROBE_EFFORT = 0.1
"""The share of the time limit for the best order at each value tried, of which there are many."""


def last_true(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The last value up to `high` for which a condition still holds. It is taken to at `low`."""
    step = 1
    while low + step <= high and holds(low + step):
        low, step = low + step, step * 2
    high = min(high, low + step - 1)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if holds(middle) else (low, middle - 1)
    return low


def largest_fitting(
    analyzers: Sequence[Analyzer], dims: Dims, name: str, budget: int
) -> int | None:
    """The value at which every graph still fits: 0 if none does, None if memory sets no limit."""
    analyzers[0].expect_dimensions([name])
    values = [_largest(analyzer, dims, name, budget) for analyzer in analyzers]
    return min((value for value in values if value is not None), default=None)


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

    def binding_at(value: int) -> Binding:
        return analyzer.binding({**dims, name: value})

    least = _least_in_range(binding_at)

    def holds(value: int) -> bool:
        allowed = _largest_allowed(binding_at, least, value)
        return not allowed or runs({**dims, name: allowed})

    low, high, step = most, most, max(most // 16, 1)
    while low >= least and not holds(low):
        low, high, step = max(low - step, least - 1), low - 1, 2 * step
    while high - low > (low // parts if parts else 0):
        middle = (low + high + 1) // 2
        low, high = (middle, high) if holds(middle) else (low, middle - 1)
    return _largest_allowed(binding_at, least, low)


def blocking_rule(analyzers: Sequence[Analyzer], dims: Dims, budget: int) -> Constraint | None:
    """What forbids these dimensions, if memory does not."""
    try:
        usages = [analyzer.unchecked(dims) for analyzer in analyzers]
    except UsageError:
        return None
    rule = next(filter(None, (usage.binding.violation() for usage in usages)), None)
    return rule if rule and all((usage.quick_peak() or 0) <= budget for usage in usages) else None


def _largest(analyzer: Analyzer, dims: Dims, name: str, budget: int) -> int | None:
    def binding_at(value: int) -> Binding:
        return analyzer.binding({**dims, name: value})

    least = _least_in_range(binding_at)

    def fits_quickly(value: int) -> bool:
        try:
            peak = analyzer.unchecked({**dims, name: value}).quick_peak()
        except UsageError:  # A tied dimension is out of range here.
            return False
        return peak is not None and peak <= budget

    def fits(value: int) -> bool:
        try:
            allowed = _largest_allowed(binding_at, least, value)
            usage = analyzer.usage({**dims, name: allowed}, _PROBE_EFFORT) if allowed else None
            return usage is None or (usage.peak or 0) <= budget
        except (ShapeError, UsageError):
            return False

    first = binding_at(least)
    if first.open:
        flags = dim_flags(first.open)
        raise UsageError(f"the largest {name} depends on the other dimensions. Give them: {flags}")
    if first.accuracy != "exact" and analyzer.graph.origin:  # Numbers may settle more shapes.
        value = last_true(fits, least - 1, _reach(fits_quickly, least))
    else:
        value = _past_dips(fits_quickly, last_true(fits_quickly, least - 1, LARGEST_TRIED))
        may_differ = analyzer.order in SIZED_ORDERS or scales_in_floats(analyzer.graph)
        if may_differ and value < LARGEST_TRIED:
            value = last_true(fits, value if fits(value) else least - 1, LARGEST_TRIED)
    allowed = _largest_allowed(binding_at, least, value)
    return None if allowed > LARGEST_TRIED - _LONGEST_STRIDE else allowed


def _least_in_range(binding_at: Callable[[int], Binding]) -> int:
    """Where a search starts: at 1, or higher under a tie such as `past=total-seq`."""

    def is_out_of_range(value: int) -> bool:
        try:
            binding_at(value)
        except UsageError:
            return True
        return False

    last = last_true(is_out_of_range, 0, LARGEST_TRIED)
    return last + 1 if last < LARGEST_TRIED else 1  # The first binding then says what is wrong.


def _reach(fits_quickly: Callable[[int], bool], least: int) -> int:
    """How far a search need look, where the quick figure may be a loose bound either way."""
    return min(last_true(fits_quickly, least - 1, LARGEST_TRIED) * 1024 + 1024, LARGEST_TRIED)


def _past_dips(fits: Callable[[int], bool], value: int) -> int:
    """Padding can make a larger size need less, so look a little beyond the first that fails."""
    while value < LARGEST_TRIED:
        further = next((v for v in range(value + 2, value + 2 + _NEARBY) if fits(v)), None)
        if further is None:
            break
        value = last_true(fits, further, LARGEST_TRIED)
    return value


def _largest_allowed(binding_at: Callable[[int], Binding], least: int, value: int) -> int:
    """The largest value from `least` to this one at which the graph's shapes agree, or 0."""
    while value >= least:
        rule = binding_at(value).violation()
        if rule is None:
            return value
        value = max(_previous_zero(binding_at, zero, least, value) for zero in rule.zeros)
    return 0


def _previous_zero(binding_at: Callable[[int], Binding], size: Dim, least: int, value: int) -> int:
    """Where a size that is not 0 at `value` last was: nearby, or where it changes its sign."""

    def at(point: int) -> int:
        return binding_at(point).exact(size) or 0

    repeats = "//" in str(size) or "%" in str(size)
    reach = _LONGEST_STRIDE if repeats else _NEARBY
    for lower in range(value - 1, max(value - reach, least) - 1, -1):
        if at(lower) == 0:
            return lower
    side = 1 if at(value) > 0 else -1
    crossing = last_true(lambda point: at(point) * side <= 0, least - 1, value - 1)
    return crossing if crossing >= least and at(crossing) == 0 else 0
