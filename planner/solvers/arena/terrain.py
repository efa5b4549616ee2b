"""The partial packing of the exact search, built from the bottom up.

Sets of blocks and sets of sections are bit masks.
"""

from itertools import accumulate
from operator import or_

from liverange.solvers.arena.sections import Sections

State = tuple[int, int, list[int]]


def members(bits: int) -> list[int]:
    """The members of a set, in rising order."""
    found = []
    while bits:
        highest = bits.bit_length() - 1
        found.append(highest)
        bits ^= 1 << highest
    found.reverse()
    return found


def stretch(start: int, stop: int) -> int:
    """The set of the sections from `start` up to `stop`."""
    return (1 << stop) - (1 << max(start, 0))


class Terrain:
    """The filled height (floor) of each section, and the blocks that are not placed yet."""

    def __init__(self, sections: Sections) -> None:
        self.sections = sections
        self.lower: list[int] = sections.lower.tolist()
        self.upper: list[int] = sections.upper.tolist()
        self.size: list[int] = sections.size.tolist()
        starting, ending = [0] * (sections.count + 2), [0] * (sections.count + 1)
        for block in range(len(sections)):
            starting[self.lower[block]] |= 1 << block
            ending[self.upper[block]] |= 1 << block
        # Each of these is a set of blocks for each section, or for the border before it.
        self.after: list[int] = list(accumulate(reversed(starting), or_))[::-1]
        self.before: list[int] = list(accumulate(ending, or_))
        self.everything = self.after[0]
        self.across = [self.everything & ~(a | b) for a, b in zip(self.after, self.before)]
        self.over = [self.everything & ~(a | b) for a, b in zip(self.after[1:], self.before)]
        self.clear(sections.peak)

    def clear(self, capacity: int) -> None:
        self.capacity = capacity
        self.floor = [0] * self.sections.count
        self.slack: list[int] = [capacity - load for load in self.sections.loads.tolist()]
        """The room that each section may yet waste."""
        self.waiting = self.everything
        self.barred = 0
        """Blocks that may not go on the floor under them until another block has raised it."""

    def inside(self, start: int, stop: int) -> int:
        """The waiting blocks that lie wholly in these sections."""
        return self.waiting & self.after[start] & self.before[stop]

    def state(self, sections: int) -> State:
        """All that the search could see from the first of these sections to the last."""
        start = (sections & -sections).bit_length() - 1
        stop = min(sections.bit_length(), len(self.floor))
        here = self.waiting & ~(self.before[start] | self.after[stop])
        return here, here & self.barred, self.floor[start:stop]

    def joined(self, border: int) -> bool:
        """Whether a waiting block crosses the border. If none does, each side is on its own."""
        return bool(self.across[border] & self.waiting)

    def level_stop(self, start: int) -> int:
        """Where the level ground that has section `start` in it ends."""
        floor, across, waiting = self.floor, self.across, self.waiting
        level, stop = floor[start], start + 1
        while across[stop] & waiting and floor[stop] == level:
            stop += 1
        return stop

    def level_start(self, section: int) -> int:
        floor, across, waiting = self.floor, self.across, self.waiting
        level = floor[section]
        while across[section] & waiting and floor[section - 1] == level:
            section -= 1
        return section

    def set_floor(self, start: int, stop: int, level: int) -> None:
        self.floor[start:stop] = [level] * (stop - start)

    def waste(self, start: int, stop: int, depth: int) -> None:
        """Raise level ground without putting a block there. A negative depth undoes it."""
        self.set_floor(start, stop, self.floor[start] + depth)
        self.slack[start:stop] = [slack - depth for slack in self.slack[start:stop]]

    def unfillable_basin(self, block: int) -> tuple[int, int] | None:
        """A section beside a newly placed block that must waste too much, and those that show it.

        Under the lower of two walls, only the blocks that lie between the walls can go.
        """
        floor, across, waiting = self.floor, self.across, self.waiting
        top = floor[self.lower[block]]
        for near, step in ((self.lower[block], -1), (self.upper[block], 1)):
            if not across[near] & waiting:
                continue
            far, highest = near, -1
            while highest < top and across[far] & waiting:
                wall = floor[far if step > 0 else far - 1]
                if wall > highest:
                    highest = wall
                    start, stop = (near, far) if step > 0 else (far, near)
                    section = self._short_section(start, stop, min(wall, top))
                    if section is not None:
                        return section, 1 << start - 1 | 1 << section | 1 << stop
                far += step
        return None

    def _short_section(self, start: int, stop: int, brim: int) -> int | None:
        floor, slack, size, over = self.floor, self.slack, self.size, self.over
        inside = self.inside(start, stop)
        for section in range(start, stop):
            lacking = brim - floor[section] - slack[section]
            if lacking <= 0:
                continue
            blocks = inside & over[section]
            while lacking > 0:
                if not blocks:
                    return section
                block = blocks.bit_length() - 1
                lacking -= size[block]
                blocks ^= 1 << block
        return None
