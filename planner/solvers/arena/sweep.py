"""The quickest packer: blocks take the smallest free gap in the order that they are born.

That is what an allocator does at run time, and it wastes more than a packer that sees the future.
It finishes a large packing for which time has run out.
"""

from bisect import bisect_left, insort

import numpy as np

from liverange.solvers.arena.sections import Integers, Sections


def sweep(sections: Sections, blocks: Integers, base: int) -> list[int]:
    """Offsets from `base` up for these blocks, whose indices must be in order."""
    lower, size = sections.lower[blocks].tolist(), sections.size[blocks].tolist()
    by_death = np.argsort(sections.upper[blocks], kind="stable")
    deaths = sections.upper[blocks][by_death].tolist()
    dying, dead = by_death.tolist(), 0
    gaps, offsets = _Gaps(base), list[int]()
    for born, needed in zip(lower, size):
        while deaths[dead] <= born:
            gaps.give(offsets[dying[dead]], size[dying[dead]])
            dead += 1
        offsets.append(gaps.take(needed))
    return offsets


class _Gaps:
    """The free stretches below `top`. Neighbours are joined."""

    def __init__(self, base: int) -> None:
        self.top = base
        self.by_size: list[tuple[int, int]] = []
        self.end_of: dict[int, int] = {}
        self.start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        at = bisect_left(self.by_size, (size, 0))
        if at == len(self.by_size):
            self.top += size
            return self.top - size
        length, start = self.by_size.pop(at)
        del self.end_of[start], self.start_of[start + length]
        if length > size:
            self._add(start + size, start + length)
        return start

    def give(self, start: int, size: int) -> None:
        end = start + size
        if end in self.end_of:
            end = self._remove(end, self.end_of[end])[1]
        if start in self.start_of:
            start = self._remove(self.start_of[start], start)[0]
        if end == self.top:
            self.top = start
        else:
            self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        insort(self.by_size, (end - start, start))
        self.end_of[start], self.start_of[end] = end, start

    def _remove(self, start: int, end: int) -> tuple[int, int]:
        del self.by_size[bisect_left(self.by_size, (end - start, start))]
        del self.end_of[start], self.start_of[end]
        return start, end
