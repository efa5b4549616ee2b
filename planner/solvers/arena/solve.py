"""The two ways to pack blocks: at once, or as well as a time limit allows."""

import heapq
import math
import time
from collections.abc import Sequence
from contextlib import suppress

from liverange.solvers.arena.greedy import attempts
from liverange.solvers.arena.improve import Improver
from liverange.solvers.arena.pieces import split
from liverange.solvers.arena.problem import Block, Packing
from liverange.solvers.arena.sections import Integers, Reduction, Sections
from liverange.solvers.arena.skyline import skyline
from liverange.solvers.arena.validate import validate
from liverange.support.progress import report_progress

_QUICK_EFFORT = 200_000
"""About a tenth of a second, counted in work so that the answer is the same on any machine."""
_WAITED_EFFORT = 1_000_000
"""A first packing of up to 16,000 blocks is finished whatever the time limit."""
_SECONDS_TO_FINISH = 5e-6
"""For each block: a last quick pass and the check, for which the search leaves time."""


def quick_pack(blocks: Sequence[Block], align: int = 1) -> Packing:
    """The best of a few greedy packings, or of one if the problem is large."""
    reduction = _reduce(blocks, align)
    sections = reduction.sections
    return _checked(blocks, align, reduction, _quick_offsets(sections), sections.peak)


def quick_height(lowers: list[int], uppers: list[int], sizes: list[int], align: int = 1) -> int:
    """The height of `quick_pack`, in half the time, without the offsets."""
    reduction = Reduction.of_columns(lowers, uppers, sizes, align)
    return reduction.sections.height(_quick_offsets(reduction.sections)) * reduction.unit


def search_packing(
    blocks: Sequence[Block], align: int = 1, capacity: int | None = None, time_limit: float = 10.0
) -> Packing:
    """The lowest packing found in `time_limit` seconds, or before Ctrl-C.

    The search starts from `quick_pack`'s answer, which it waits for unless the problem is large.
    It stops early when it has proven a packing optimal, or has one within `capacity`.
    """
    deadline = time.monotonic() + time_limit - _SECONDS_TO_FINISH * len(blocks)
    reduction = _reduce(blocks, align)
    search = _Search(reduction, (capacity or 0) // reduction.unit, deadline)
    with suppress(TimeoutError, KeyboardInterrupt):
        search.run(deadline)
    return _checked(blocks, align, reduction, search.offsets, search.lower_bound)


class _Search:
    """Works on the tallest piece. `offsets` is a valid packing at every moment."""

    def __init__(self, reduction: Reduction, capacity: int, deadline: float) -> None:
        self.sections, self.unit, self.capacity = reduction.sections, reduction.unit, capacity
        self.lower_bound = self.sections.peak
        report_progress(f"packing {len(self.sections):,} buffers")
        self.offsets = _quick_offsets(self.sections, deadline)

    @property
    def goal(self) -> int:
        return max(self.capacity, self.lower_bound)

    def run(self, deadline: float) -> None:
        if self.sections.height(self.offsets) <= self.goal:
            return
        self.offsets, pieces = split(self.sections, self.offsets, self.goal, deadline)
        improvers = [
            Improver(piece.sections, self.offsets[piece.blocks] - piece.base, deadline)
            for piece in pieces
        ]
        tallest = [(-p.base - i.height, n) for n, (p, i) in enumerate(zip(pieces, improvers))]
        heapq.heapify(tallest)
        while tallest and -tallest[0][0] > self.goal:
            depth, index = tallest[0]
            piece, improver = pieces[index], improvers[index]
            report_progress(
                f"packing: {-depth * self.unit:,} bytes so far, "
                f"at least {self.lower_bound * self.unit:,} needed"
            )
            improver.step(self.goal - piece.base, must_fit=self.goal == self.capacity)
            self.offsets[piece.blocks] = improver.offsets + piece.base
            self.lower_bound = max(self.lower_bound, piece.base + improver.lower_bound)
            heapq.heapreplace(tallest, (-piece.base - improver.height, index))


def _quick_offsets(sections: Sections, deadline: float = math.inf) -> Integers:
    first, *others = attempts(sections)
    may_hurry = first.packer is skyline and first.cost > _WAITED_EFFORT
    best, spent = first.run(sections, deadline if may_hurry else math.inf), first.cost
    for attempt in others:
        spent += attempt.cost
        if spent > _QUICK_EFFORT or sections.height(best) == sections.peak:
            break
        best = min(best, attempt.run(sections), key=sections.height)
    return best


def _reduce(blocks: Sequence[Block], align: int) -> Reduction:
    if align < 1:
        raise ValueError(f"the alignment must be at least 1, not {align}")
    for index, (lower, upper, size) in enumerate(blocks):
        if size < 0 or upper <= lower:
            raise ValueError(f"block {index} has a negative size or no lifetime: {blocks[index]}")
    return Reduction.of(blocks, align)


def _checked(
    blocks: Sequence[Block], align: int, reduction: Reduction, offsets: Integers, bound: int
) -> Packing:
    height = reduction.sections.height(offsets)
    unit = reduction.unit
    packing = Packing(reduction.byte_offsets(offsets), height * unit, bound * unit)
    validate(blocks, packing, align)
    return packing
