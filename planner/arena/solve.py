"""The two ways to pack blocks: at once, or as well as a time limit allows."""

from collections.abc import Sequence

from liverange.arena.greedy import attempts
from liverange.arena.problem import Block, Packing
from liverange.arena.sections import Integers, Reduction, Sections
from liverange.arena.validate import validate

_QUICK_EFFORT = 200_000
"""About a tenth of a second, counted in work so that the answer is the same on any machine."""


def quick_pack(blocks: Sequence[Block], align: int = 1) -> Packing:
    """The best of a few greedy packings, or of one if the problem is large."""
    reduction = _reduce(blocks, align)
    sections = reduction.sections
    return _checked(blocks, align, reduction, _quick_offsets(sections), sections.peak)


def _quick_offsets(sections: Sections) -> Integers:
    first, *others = attempts(sections)
    best, spent = first.run(sections), first.cost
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
