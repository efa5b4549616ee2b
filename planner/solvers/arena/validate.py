"""The check that every packing passes. It shares no code with the packers."""

from bisect import bisect_left
from collections.abc import Sequence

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
    lowers, uppers = [block.lower for block in blocks], [block.upper for block in blocks]
    ends = [offset + block.size for block, offset in zip(blocks, offsets)]
    solid = [index for index, block in enumerate(blocks) if block.size]
    deaths = sorted(solid, key=uppers.__getitem__, reverse=True)
    live: list[int] = []
    starts: list[int] = []
    for index in sorted(solid, key=lowers.__getitem__):
        while uppers[deaths[-1]] <= lowers[index]:
            at = bisect_left(starts, offsets[deaths.pop()])
            del live[at], starts[at]
        at = bisect_left(starts, offsets[index])
        if at and ends[live[at - 1]] > offsets[index]:
            return live[at - 1], index
        if at < len(live) and starts[at] < ends[index]:
            return live[at], index
        live.insert(at, index)
        starts.insert(at, offsets[index])
    return None


def _describe(blocks: Sequence[Block], offsets: Sequence[int], index: int) -> str:
    lower, upper, size = blocks[index]
    return f"block {index} ({size} bytes at offset {offsets[index]}, alive in [{lower}, {upper}))"
