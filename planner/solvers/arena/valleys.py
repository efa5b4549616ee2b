"""Valleys, the places where the exact search makes its choices.

A valley is level ground with higher ground, or the edge of an independent piece, on both sides.
Only a block that lies wholly inside it can rest on it. So each of its sections is either covered
by one of those blocks or left open, and an open section wastes room.
"""

from typing import NamedTuple

from liverange.solvers.arena.terrain import Terrain, members, stretch


class Valley(NamedTuple):
    urgency: tuple[int, float, int]
    """The search takes the valley with the least."""
    start: int
    stop: int
    level: int
    walls: tuple[int, int]
    section: int = 0
    """The section to decide next."""
    candidates: int = 0
    """The blocks that may cover it. With none, the valley is given up to its lower wall."""
    may_stay_open: bool = False

    @property
    def surroundings(self) -> int:
        """The sections on which all that is known of it depends."""
        return stretch(self.start - 1, self.stop + 1)


class DeadEnd(NamedTuple):
    start: int
    stop: int
    """A valley that cannot be filled."""


_FORCED = (-1, 0.0, 0)


def survey(
    terrain: Terrain, valleys: list[Valley], start: int, stop: int, failures: list[float]
) -> list[Valley] | DeadEnd:
    """The valleys as they are after a change to the sections from `start` to `stop`."""
    if terrain.joined(start):
        start = terrain.level_start(start - 1)
    if terrain.joined(stop):
        stop = terrain.level_stop(stop)
    valleys = [valley for valley in valleys if valley.stop <= start or valley.start >= stop]
    floor, edge = terrain.floor, terrain.capacity + 1
    while start < stop:
        end = terrain.level_stop(start)
        if terrain.over[start] & terrain.waiting:
            left = floor[start - 1] if terrain.joined(start) else edge
            right = floor[end] if terrain.joined(end) else edge
            if left > floor[start] < right:
                valley = _examine(terrain, start, end, (left, right), failures)
                if valley is None:
                    return DeadEnd(start, end)
                valleys.append(valley)
        start = end
    return valleys


def _examine(
    terrain: Terrain, start: int, stop: int, walls: tuple[int, int], failures: list[float]
) -> Valley | None:
    level, size, slack = terrain.floor[start], terrain.size, terrain.slack
    depth = min(walls) - level
    inside = terrain.inside(start, stop)
    blocks = members(inside & ~terrain.barred)
    candidates = openable = 0
    if blocks:
        # Whatever lies over an open section rests on a wall or on one of these blocks.
        least_waste = min(depth, min([size[block] for block in blocks]))
        candidates, openable = _complete_rows(terrain, start, stop, blocks, least_waste)
    if not candidates:
        # If a block fits in the wasted room, a lower packing has it there.
        if min(slack[start:stop]) < depth or any(size[b] <= depth for b in members(inside)):
            return None
        return Valley(_FORCED, start, stop, level, walls)

    # Decide where choices are few and failures have been many.
    over, best = terrain.over, None
    for section in range(start, stop):
        if count := (candidates & over[section]).bit_count():
            count += openable >> section & 1
            urgency = (level, count / failures[section], slack[section]) if count > 1 else _FORCED
            if best is None or urgency < best:
                best, chosen = urgency, section
    assert best is not None
    may_stay_open = bool(openable >> chosen & 1)
    return Valley(best, start, stop, level, walls, chosen, candidates & over[chosen], may_stay_open)


def _complete_rows(
    terrain: Terrain, start: int, stop: int, blocks: list[int], least_waste: int
) -> tuple[int, int]:
    """The blocks and the open sections that are part of some row from wall to wall.

    A row is a path over borders: a block leads from its start to its end, and a section with
    room to waste leads to the next. One pass finds what the left wall reaches, and a pass back
    keeps what also reaches the right wall.
    """
    lower, upper, slack = terrain.lower, terrain.upper, terrain.slack
    reached = [False] * (stop + 1)
    reached[start] = True
    steps: list[tuple[int, int, int]] = []
    following = iter(blocks)
    block = next(following)
    for border in range(start, stop):
        if reached[border] and slack[border] >= least_waste:
            reached[border + 1] = True
            steps.append((border, border + 1, -1))
        while block >= 0 and lower[block] == border:
            if reached[border]:
                reached[upper[block]] = True
                steps.append((border, upper[block], block))
            block = next(following, -1)

    candidates = openable = 0
    leads_on = [False] * stop + [True]
    for source, target, block in reversed(steps):
        if leads_on[target]:
            leads_on[source] = True
            if block < 0:
                openable |= 1 << source
            else:
                candidates |= 1 << block
    return candidates, openable
