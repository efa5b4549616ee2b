"""The largest value of a traced model's dimension. Each value tried costs a trace, so few are."""

from collections.abc import Callable

from liverange.analysis.analyzer import Analyzer
from liverange.analysis.binding import Dims, dim_flags
from liverange.support.errors import LimitError, ShapeError, UsageError

_LARGEST = 2**40
_MOST_GROWTH = 8
_LONGEST_TABLE = 2**20
"""Far beyond this a trace no longer works out its indices, and misses the end of a table."""


class Retracing:
    least = 1

    def __init__(self, analyzer: Analyzer, dims: Dims, name: str) -> None:
        self.analyzer, self.dims, self.name = analyzer, dims, name
        origin = analyzer.graph.traced
        assert origin is not None, "only a traced graph is searched in this way"
        self.step = origin.step(name)
        self.known = max(origin.example[name] // self.step, 1)
        if others := analyzer.binding({**dims, name: origin.example[name]}).open:
            raise UsageError(
                f"the largest {name} depends on the other dimensions. "
                f"Give them: {dim_flags(others)}"
            )

    def largest(self, budget: int) -> tuple[int | None, bool]:
        """The value, and whether it is the formula's. Two traces are enough to confirm that."""
        hint = None
        if self.analyzer.graph.has_formulas:
            hint = last_within(self._by_formula, budget, self.known, None)
            if hint is None:
                return None, True
            checked = max(_LONGEST_TABLE // self.step, self.known)
            if hint > checked and self._by_trace(checked) is None:
                hint = checked
        units = last_within(
            self._by_trace, budget, self.known, None if hint is None else max(hint, 1)
        )
        return units and units * self.step, units == hint

    def last_allowed(self, value: int) -> int:
        return value // self.step * self.step

    def obstacle(self, value: int) -> str | None:
        """Why the model does not run at the next value, if it does not."""
        try:
            self.analyzer.usage({**self.dims, self.name: value + self.step})
        except (ShapeError, LimitError) as error:
            return f"it is not memory that limits {self.name}: {error}"
        return None

    def _by_formula(self, units: int) -> int | None:
        return self.analyzer.unchecked({**self.dims, self.name: units * self.step}).quick_peak()

    def _by_trace(self, units: int) -> int | None:
        try:
            return self.analyzer.usage({**self.dims, self.name: units * self.step}).peak
        except (ShapeError, LimitError):
            return None


def last_within(
    peak: Callable[[int], int | None], budget: int, known: int, hint: int | None
) -> int | None:
    """`peak` is None where the model does not run. It does at `known`."""
    peaks: dict[int, int] = {}
    low, high, tries = 0, _LARGEST + 1, 0
    value = min(known if hint is None else hint, _LARGEST)
    while high - low > 1:
        found, tries = peak(value), tries + 1
        if found is not None:
            peaks[value] = found
        # A size below the example's that does not run is too small, as for a kernel's window.
        is_below = value < known if found is None else found <= budget
        low, high = (value, high) if is_below else (low, value)
        guess = _on_the_line(peaks, budget) if tries % 4 else None
        if tries == 1 and found is not None:
            guess = value + (1 if hint is not None else value) if is_below else value - 1
        farthest = min(high - 1, max(low * _MOST_GROWTH, known))
        if guess is None or not low <= guess <= high:
            guess = (low + high) // 2
        value = max(min(guess, farthest), low + 1)
    return None if low == _LARGEST else low if low in peaks else 0


def _on_the_line(peaks: dict[int, int], budget: int) -> int | None:
    """Where the line through the two peaks nearest to the budget meets it."""
    nearest = sorted(peaks.items(), key=lambda point: abs(point[1] - budget))[:2]
    if len(nearest) < 2 or nearest[0][1] == nearest[1][1]:
        return None
    (x, y), (other_x, other_y) = nearest
    return x + (budget - y) * (other_x - x) // (other_y - y)
