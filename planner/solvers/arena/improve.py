"""Local search that lowers one independent piece of a packing, in short attempts."""

import time
from collections.abc import Iterator
from itertools import count, cycle, islice

import numpy as np
from numpy.typing import NDArray

from liverange.solvers.arena.exact import ExactSearch, OutOfNodes
from liverange.solvers.arena.greedy import attempts, shares
from liverange.solvers.arena.sections import Integers, Sections

MOST_EXACT_BLOCKS = 5_000
"""The exact search's sets grow with the square of this. Larger pieces are only packed greedily."""

_NODES_PER_BLOCK = 2
_NOISE = 0.3
_STRIDES = (64, 32, 64, 4, 64, 16, 64, 0, 64, 8, 64)
"""In 64ths of the way from the best height to the goal. Failing at 0 proves the best optimal."""
_STRIDES_TO_FIT = (64, 64, 64, 32, 64, 64, 64, 64, 64, 8, 64, 64, 64)
"""When only the goal counts. The shorter ones make a miss end lower."""
_MEMORY = 0.6
"""The decay of each section's failure count from one search to the next."""


class Improver:
    """The best offsets of a piece so far, and the height that it is proven to need."""

    def __init__(self, sections: Sections, offsets: Integers, deadline: float) -> None:
        self.sections, self.offsets = sections, offsets
        self.height = sections.height(offsets)
        self.lower_bound = sections.peak
        self._goal = self.lower_bound
        self._strides: tuple[int, ...] = _STRIDES
        self._deadline = deadline
        self._tries = self._all_tries()

    def step(self, goal: int, must_fit: bool) -> None:
        """One more try at a height of `goal`. Raises TimeoutError at the deadline."""
        if time.monotonic() > self._deadline:
            raise TimeoutError
        self._goal = max(goal, self.lower_bound)
        self._strides = _STRIDES_TO_FIT if must_fit else _STRIDES
        offsets = next(self._tries)
        if offsets is not None and self.sections.height(offsets) < self.height:
            self.offsets, self.height = offsets, self.sections.height(offsets)

    def _all_tries(self) -> Iterator[Integers | None]:
        for attempt in attempts(self.sections):
            yield attempt.run(self.sections, self._deadline)
        random = np.random.default_rng(0)
        greedy = self._greedy_retries(random)
        if len(self.sections) > MOST_EXACT_BLOCKS:
            yield from greedy
        for turn, offsets in enumerate(self._exact_searches(random)):
            yield offsets
            # The larger the piece, the less likely an exact search is to finish.
            yield from islice(greedy, len(self.sections) // 500 or int(turn % 3 == 2))

    def _greedy_retries(self, random: "np.random.Generator") -> Iterator[Integers]:
        """Pack again and again, each time ranking the blocks that stood too high earlier."""
        sections = self.sections
        for rounds in _restart_lengths():
            for attempt in attempts(sections):
                for _ in range(4 * rounds):
                    noise = random.lognormal(0, _NOISE / 3, len(sections))
                    attempt = attempt._replace(weights=attempt.weights * noise)
                    offsets = attempt.run(sections, self._deadline)
                    yield offsets
                    too_high = offsets + sections.size > (self._goal + self.height) // 2
                    weights = attempt.weights * np.where(too_high, 2.0, 1.0)
                    attempt = attempt._replace(weights=weights / weights.max())

    def _exact_searches(self, random: "np.random.Generator") -> Iterator[Integers | None]:
        """Short searches under changing rankings: a lucky one ends far sooner than a long one."""
        search = ExactSearch(self.sections)
        rankings = cycle(_rankings(self.sections))
        failures = [1.0] * self.sections.count
        for turn, length in enumerate(_restart_lengths()):
            capacity = self._next_capacity(turn)
            weights = next(rankings) + random.normal(0, _NOISE, len(self.sections))
            failures = [1 + (each - 1) * _MEMORY for each in failures]
            nodes = _NODES_PER_BLOCK * len(self.sections) * length
            try:
                offsets = search.run(capacity, weights.tolist(), failures, nodes, self._deadline)
            except OutOfNodes:
                yield None
                continue
            if offsets is None:
                self.lower_bound = capacity + 1
            yield None if offsets is None else np.array(offsets, self.sections.size.dtype)

    def _next_capacity(self, turn: int) -> int:
        stride = self._strides[turn % len(self._strides)]
        return self.height - max(1, (self.height - self._goal) * stride // 64)


def _rankings(sections: Sections) -> list[NDArray[np.float64]]:
    """Logarithms of weights: by area, by lifetime, by size, and fullest section first."""
    size = np.log(np.maximum(shares(sections.size), 1e-300))
    span = np.log(sections.upper - sections.lower)
    loads = shares(sections.loads)
    fullest = np.array([loads[a:b].max() for a, b in zip(sections.lower, sections.upper)])
    return [size + span, span + size / 100, size + span / 100, size + span + 30 * fullest]


def _restart_lengths() -> Iterator[int]:
    """1, 1, 2, 1, 1, 2, 4, ...: the sequence of Luby, Sinclair and Zuckerman. It has no limit."""
    for run in count(1):
        length = 1
        while length <= run & -run:
            yield length
            length *= 2
