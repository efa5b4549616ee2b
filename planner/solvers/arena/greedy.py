"""Greedy packers, and the orders in which they take the blocks."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from liverange.solvers.arena.first_fit import first_fit
from liverange.solvers.arena.sections import Integers, Sections
from liverange.solvers.arena.skyline import skyline

_SKYLINE_COST = 60
_FIRST_FIT_COST = 5
"""What one block costs each packer. First fit spends another 1 on each pair that meets."""
_MOST_CONFLICTS = 2_000_000
"""First fit lists the pairs, so its memory grows with them."""


class Attempt(NamedTuple):
    packer: Callable[[Sections, Integers, float], Integers]
    weights: NDArray[np.float64]
    """The heaviest block goes first, and the earliest among equals."""
    cost: int
    """In units of about half a microsecond."""

    def run(self, sections: Sections, deadline: float = math.inf) -> Integers:
        """Once `time.monotonic()` passes the deadline, it finishes crudely or raises
        TimeoutError."""
        return self.packer(sections, np.argsort(-self.weights, kind="stable"), deadline)


def attempts(sections: Sections) -> Iterator[Attempt]:
    """Packers with rankings. The first is the cheapest packer, with the ranking that suits it."""
    size, span = shares(sections.size), shares(sections.upper - sections.lower)
    area, longest = size * span, span + size / (sections.count + 1)
    cost = _SKYLINE_COST * len(sections)
    skylines = [Attempt(skyline, weights, cost) for weights in (area, size, longest)]
    cost = _FIRST_FIT_COST * len(sections) + sections.conflicts
    if sections.conflicts > _MOST_CONFLICTS:
        yield from skylines
        return
    fits = [Attempt(first_fit, weights, cost) for weights in (size, area, longest)]
    for pair in zip(skylines, fits):
        yield from sorted(pair, key=lambda attempt: attempt.cost)


def shares(values: Integers) -> NDArray[np.float64]:
    """Each value over the largest, which is a float however large the values are."""
    return np.asarray(values / values.max(initial=1), np.float64)
