"""The one search for the last value at which a condition holds."""

from collections.abc import Callable


def bisect_last(
    holds: Callable[[int], bool],
    low: int,
    high: int,
    slack: Callable[[int, int], int] = lambda low, high: 0,
) -> int:
    """The last value up to `high` at which the condition holds. It is assumed to at `low`.

    The search ends early once the range that is left is no wider than `slack(low, high)`.
    """
    while high - low > slack(low, high):
        middle = (low + high + 1) // 2
        low, high = (middle, high) if holds(middle) else (low, middle - 1)
    return low


def last_true(holds: Callable[[int], bool], low: int, high: int) -> int:
    """As `bisect_last`, in few trials where the answer is near `low` and `high` is vast."""
    step = 1
    while low + step <= high and holds(low + step):
        low, step = low + step, step * 2
    return bisect_last(holds, low, min(high, low + step - 1))
