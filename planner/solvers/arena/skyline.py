"""Skyline packing: fill the lowest stretch of the outline with the best blocks that fit inside it.

Its cost does not depend on how many blocks are alive at once, so it suits the nested lifetimes
of a training step.
"""

import time
from bisect import bisect_right
from heapq import heappop, heappush

import numpy as np

from liverange.solvers.arena.sections import Integers, Sections
from liverange.solvers.arena.sweep import sweep

_PLACED = 2**31 - 1
_SHORT_SCAN = 40
"""Up to this many blocks, a Python loop is quicker than a call to numpy."""


def skyline(sections: Sections, order: Integers, deadline: float) -> Integers:
    """Past the deadline, the blocks that are left go on top in the quickest way."""
    waiting, outline = _Waiting(sections, order), _Outline(sections.count)
    lower, upper, size = sections.lower.tolist(), sections.upper.tolist(), sections.size.tolist()
    offsets = [0] * len(sections)
    left = len(sections)
    while left:
        if time.monotonic() > deadline:
            return _topped_up(sections, np.array(offsets, sections.size.dtype), waiting)
        level, start, stop = outline.pop_lowest()
        row = waiting.take_row(start, stop)
        if not row:
            outline.raise_to_neighbour(start, stop)
            continue
        for block in row:
            offsets[block] = level
            if start < lower[block]:
                outline.set(start, lower[block], level)
            start = upper[block]
            outline.set(lower[block], start, level + size[block])
        if start < stop:
            outline.set(start, stop, level)
        left -= len(row)
    return np.array(offsets, sections.size.dtype)


def _topped_up(sections: Sections, offsets: Integers, waiting: "_Waiting") -> Integers:
    is_placed = waiting.turns == _PLACED
    base = int((offsets + sections.size)[is_placed].max(initial=0))
    rest = np.flatnonzero(~is_placed)
    offsets[rest] = sweep(sections, rest, base)
    return offsets


class _Outline:
    """Level stretches of sections, side by side. A stretch is known by its start."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.level = [-1] * (count + 1)
        self.stop = [0] * (count + 1)
        self.start_before = [count] * (count + 1)
        self.heap: list[tuple[int, int]] = []
        self.set(0, count, 0)

    def set(self, start: int, stop: int, level: int) -> None:
        self.level[start] = level
        self.stop[start] = stop
        self.start_before[stop] = start
        heappush(self.heap, (level, start))

    def pop_lowest(self) -> tuple[int, int, int]:
        """The leftmost of the lowest stretches, joined with those at its level next to it."""
        levels = self.level
        level, start = heappop(self.heap)
        while levels[start] != level:
            level, start = heappop(self.heap)
        stop = self.stop[start]
        while levels[stop] == level:
            levels[stop] = -1
            stop = self.stop[stop]
        return level, start, stop

    def raise_to_neighbour(self, start: int, stop: int) -> None:
        before, after = self.level[self.start_before[start]], self.level[stop]
        self.set(start, stop, before if after < 0 or 0 <= before < after else after)


class _Waiting:
    """The blocks that have no place yet, and their turns."""

    def __init__(self, sections: Sections, order: Integers) -> None:
        self.order = order.tolist()
        self.lower, self.upper = sections.lower.tolist(), sections.upper.tolist()
        self.first = np.searchsorted(sections.lower, np.arange(sections.count + 1)).tolist()
        self.uppers = sections.upper.astype(np.int32)
        self.turns = np.empty(len(sections), np.int32)
        self.turns[order] = np.arange(len(sections))
        self.turn = self.turns.tolist()

    def take_row(self, start: int, stop: int) -> list[int]:
        """The best blocks inside these sections that do not meet each other, left to right."""
        row: list[int] = []
        ends: list[int] = []
        for turn in self._best_inside(start, stop):
            block = self.order[turn]
            at = bisect_right(ends, self.lower[block])
            if at == len(row) or self.upper[block] <= self.lower[row[at]]:
                row.insert(at, block)
                ends.insert(at, self.upper[block])
                self.turn[block] = self.turns[block] = _PLACED
        return row

    def _best_inside(self, start: int, stop: int) -> list[int]:
        first, last = self.first[start], self.first[stop]
        if last - first <= _SHORT_SCAN:
            turn, upper = self.turn, self.upper
            return sorted(
                [turn[b] for b in range(first, last) if turn[b] != _PLACED and upper[b] <= stop]
            )
        turns = self.turns[first:last]
        best = first + int(turns.argmin())
        if self._fills_much(best, start, stop):
            return [self.turn[best]]
        turns = np.where(self.uppers[first:last] <= stop, turns, _PLACED)
        least = int(turns.min())
        if least == _PLACED:
            return []
        # One short block would leave nearly the same stretch to be scanned again, so take many.
        many = 1 + (last - first) // 256
        if many == 1 or self._fills_much(self.order[least], start, stop):
            return [least]
        turns = np.partition(turns, many)[:many]
        return sorted([turn for turn in turns.tolist() if turn != _PLACED])

    def _fills_much(self, block: int, start: int, stop: int) -> bool:
        inside = self.turn[block] != _PLACED and self.upper[block] <= stop
        return inside and 16 * (self.upper[block] - self.lower[block]) > stop - start
