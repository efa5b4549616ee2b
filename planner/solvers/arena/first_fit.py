"""First fit: each block in its turn takes the lowest gap that holds it.

Its cost follows the number of pairs of blocks that meet, so it suits short lifetimes.
"""

import math
import time

import numpy as np

from liverange.solvers.arena.sections import Integers, Sections


def first_fit(sections: Sections, order: Integers, deadline: float) -> Integers:
    earlier, stops = _earlier_neighbours(sections, order)
    taken: list[tuple[int, int]] = []
    start = 0
    for size, stop in zip(sections.size[order].tolist(), stops):
        if deadline < math.inf and time.monotonic() > deadline:
            raise TimeoutError
        offset = 0
        for bottom, top in sorted(map(taken.__getitem__, earlier[start:stop])):
            if top > offset:
                if bottom - offset >= size:
                    break
                offset = top
        taken.append((offset, offset + size))
        start = stop
    offsets = np.empty_like(sections.size)
    offsets[order] = [bottom for bottom, _ in taken]
    return offsets


def _earlier_neighbours(sections: Sections, order: Integers) -> tuple[memoryview, list[int]]:
    """Turn by turn, the earlier turns whose blocks meet this one's, and where each run stops."""
    counts = sections.later_neighbours
    indices = np.arange(len(sections))
    turn = np.empty_like(indices)
    turn[order] = indices
    one = np.repeat(turn, counts)
    other = turn[np.arange(len(one)) + np.repeat(indices + 1 + counts - counts.cumsum(), counts)]
    later = np.maximum(one, other)
    pairs = np.sort(later << 32 | np.minimum(one, other))
    stops = np.bincount(later, minlength=len(sections)).cumsum()
    return (pairs & 0xFFFFFFFF).data, stops.tolist()
