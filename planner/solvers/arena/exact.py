"""A complete search for a packing within a capacity.

Any packing can settle until each block rests on another or on zero, so, as in MiniMalloc
(Moffitt, ASPLOS 2023), it is enough to stack blocks from the bottom up. This search takes the
lowest valley, picks one section of it, and tries each block that could cover it, then none.

Every failure comes with a set of sections whose state alone causes it. A choice that changed none
of them is not to blame, so the search jumps back over it. That is also what keeps the pieces of a
problem apart once no waiting block joins them. Failures are remembered, since other choices often
lead to the same state.
"""

import time
from collections.abc import Generator
from operator import attrgetter

from liverange.solvers.arena.sections import Sections
from liverange.solvers.arena.terrain import State, Terrain, members, stretch
from liverange.solvers.arena.valleys import DeadEnd, Valley, survey

_Node = Generator["_Node", int, int]
"""A node of the search. It yields its children, and is sent and returns the sections to blame."""

_SOLVED = 0
_MOST_REFUTED = 20_000
_FLUSH_BONUS = 2.0
"""Added to a block's weight for each wall that it touches, and again if it is level with it."""


class OutOfNodes(Exception):
    """The search was given up, which proves nothing."""


class ExactSearch:
    def __init__(self, sections: Sections) -> None:
        self.terrain = terrain = Terrain(sections)
        self.offsets = [0] * len(sections)
        self.weights: list[float] = []
        self.failures: list[float] = []
        self.refuted: dict[tuple[int, ...], tuple[int, State]] = {}
        """A valley's last failure: the sections to blame, and their state at the time."""
        by_span: dict[tuple[int, int], list[int]] = {}
        last_alike: dict[tuple[int, int, int], int] = {}
        self.same_span: list[list[int]] = []
        self.twin: list[int] = []
        """For each block, the set that holds the identical block before it, or nothing."""
        for block, shape in enumerate(zip(terrain.lower, terrain.upper, terrain.size)):
            self.same_span.append(by_span.setdefault(shape[:2], []))
            self.same_span[block].append(block)
            self.twin.append(last_alike.get(shape, 0))
            last_alike[shape] = 1 << block

    def run(
        self,
        capacity: int,
        weights: list[float],
        failures: list[float],
        node_limit: int,
        deadline: float,
    ) -> list[int] | None:
        """Offsets within `capacity`, or None if there are none.

        Heavier blocks are tried first. `failures` has a positive count for each section, which
        steers the search and grows where it fails.
        """
        terrain = self.terrain
        if capacity < terrain.sections.peak:
            return None
        terrain.clear(capacity)
        self.failures = failures
        self.refuted.clear()
        self.weights = list(weights)
        for block, twin in enumerate(self.twin):
            if twin:
                self.weights[block] = self.weights[twin.bit_length() - 1]

        path = [self._visit([], 0, terrain.sections.count)]
        blame: int | None = None
        while path:
            try:
                child = next(path[-1]) if blame is None else path[-1].send(blame)
            except StopIteration as finished:
                blame = finished.value
                if blame == _SOLVED:
                    return list(self.offsets)
                path.pop()
                continue
            node_limit -= 1
            if node_limit < 0:
                raise OutOfNodes
            if time.monotonic() > deadline:
                raise TimeoutError
            path.append(child)
            blame = None
        return None

    def _visit(self, known: list[Valley], start: int, stop: int) -> _Node:
        terrain = self.terrain
        if not terrain.waiting:
            return _SOLVED
        valleys = survey(terrain, known, start, stop, self.failures)
        if isinstance(valleys, DeadEnd):
            for section in range(valleys.start, valleys.stop):
                self.failures[section] += 1
            return stretch(valleys.start - 1, valleys.stop + 1)

        valley = min(valleys, key=attrgetter("urgency"))
        place = (valley.start, valley.stop, valley.level, terrain.inside(valley.start, valley.stop))
        if place in self.refuted:
            blame, state = self.refuted[place]
            if terrain.state(blame) == state:
                return blame
        blame = yield from self._branch(valley, valleys)
        if len(self.refuted) >= _MOST_REFUTED:
            self.refuted.clear()
        self.refuted[place] = blame, terrain.state(blame)
        return blame

    def _branch(self, valley: Valley, valleys: list[Valley]) -> _Node:
        terrain = self.terrain
        blame = valley.surroundings
        for block in self._in_order(valley):
            cause = yield from self._place(block, valley, valleys)
            if not cause & stretch(terrain.lower[block], terrain.upper[block]):
                return cause
            blame |= cause
        if valley.may_stay_open or not valley.candidates:
            cause = yield from self._leave_open(valley, valleys)
            if not cause & stretch(valley.start, valley.stop):
                return cause
            blame |= cause
        return blame

    def _in_order(self, valley: Valley) -> list[int]:
        """The candidates, best first. Of identical blocks only the first that waits is one."""
        terrain = self.terrain
        left, right = valley.walls

        def merit(block: int) -> float:
            top = valley.level + terrain.size[block]
            flush = (terrain.lower[block] == valley.start) * (1 + (top == left))
            flush += (terrain.upper[block] == valley.stop) * (1 + (top == right))
            return self.weights[block] + _FLUSH_BONUS * flush

        blocks = [b for b in members(valley.candidates) if not self.twin[b] & terrain.waiting]
        return sorted(blocks, key=merit, reverse=True)

    def _place(self, block: int, valley: Valley, valleys: list[Valley]) -> _Node:
        terrain = self.terrain
        lower, upper = terrain.lower[block], terrain.upper[block]
        waiting, barred = terrain.waiting, terrain.barred
        self.offsets[block] = valley.level
        terrain.set_floor(lower, upper, valley.level + terrain.size[block])
        terrain.waiting ^= 1 << block
        if basin := terrain.unfillable_basin(block):
            section, blame = basin
            self.failures[section] += 1
        else:
            terrain.barred &= terrain.before[lower] | terrain.after[upper]
            # Blocks of one span that lie directly on each other can swap, so one order will do.
            for other in self.same_span[block]:
                if self.weights[other] > self.weights[block]:
                    terrain.barred |= 1 << other
            blame = yield self._visit(valleys, valley.start, valley.stop)
        terrain.set_floor(lower, upper, valley.level)
        terrain.waiting, terrain.barred = waiting, barred
        return blame

    def _leave_open(self, valley: Valley, valleys: list[Valley]) -> _Node:
        """Bar the blocks over the valley's chosen section, or give up a valley that has none."""
        terrain, start, stop = self.terrain, valley.start, valley.stop
        barred, inside = terrain.barred, terrain.inside(start, stop)
        depth = 0 if valley.candidates else min(valley.walls) - valley.level
        terrain.barred |= inside & terrain.over[valley.section] if valley.candidates else inside
        terrain.waste(start, stop, depth)
        blame = yield self._visit(valleys, start, stop)
        terrain.waste(start, stop, -depth)
        terrain.barred = barred
        return blame
