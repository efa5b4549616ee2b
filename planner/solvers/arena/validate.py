"""The check that every packing passes. It shares no code with the packers."""

from bisect import bisect_left
from collections.abc import Sequence
from operator import itemgetter

from liverange.solvers.arena.problem import Block, Packing


class InvalidPackingError(AssertionError):
    """A packer is at fault, never its input."""


def validate(blocks: Sequence[Block], packing: Packing, align: int = 1) -> None:
    """Raise an error that names the offending blocks, unless `packing` is sound."""
    offsets = packing.offsets
    if len(offsets) != len(blocks):
        raise InvalidPackingError(f"{len(offsets)} offsets for {len(blocks)} blocks")
    for index, offset in enumerate(offsets):
        if offset < 0 or offset % align:
            raise InvalidPackingError(
                f"{_describe(blocks, offsets, index)} is not at 0 or a higher multiple of {align}"
            )
    if pair := _find_overlap(blocks, offsets):
        first, second = (_describe(blocks, offsets, index) for index in sorted(pair))
        raise InvalidPackingError(f"{first} overlaps {second}")
    top = max((offset + block.size for block, offset in zip(blocks, offsets)), default=0)
    top += -top % align
    if packing.height != top:
        raise InvalidPackingError(f"the height is given as {packing.height}, but it is {top}")
    if packing.lower_bound > top:
        raise InvalidPackingError(f"the lower bound {packing.lower_bound} is above {top}")


def _find_overlap(blocks: Sequence[Block], offsets: Sequence[int]) -> tuple[int, int] | None:
    """Replay time, keeping the live blocks in order of offset: only neighbours can collide."""
    solid = [
        (lower, upper, offset, offset + size, index)
        for index, ((lower, upper, size), offset) in enumerate(zip(blocks, offsets))
        if size
    ]
    solid.sort(key=itemgetter(0))
    deaths = sorted(solid, key=itemgetter(1), reverse=True)
    live: list[tuple[int, ...]] = []
    starts: list[int] = []
    for block in solid:
        lower, _, start, end, index = block
        while deaths[-1][1] <= lower:
            at = bisect_left(starts, deaths.pop()[2])
            del live[at], starts[at]
        at = bisect_left(starts, start)
        if at and live[at - 1][3] > start:
            return live[at - 1][4], index
        if at < len(live) and starts[at] < end:
            return live[at][4], index
        live.insert(at, block)
        starts.insert(at, start)
    return None


def _describe(blocks: Sequence[Block], offsets: Sequence[int], index: int) -> str:
    lower, upper, size = blocks[index]
    return f"block {index} ({size} bytes at offset {offsets[index]}, alive in [{lower}, {upper}))"
