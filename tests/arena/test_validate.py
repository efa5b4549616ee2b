import random

import pytest

from liverange.solvers.arena.problem import Block, Packing
from liverange.solvers.arena.validate import InvalidPackingError, validate

from support.packings import overlaps, random_blocks

BLOCKS = [Block(0, 2, 8), Block(2, 4, 8), Block(1, 3, 4)]


def test_blocks_may_touch_in_time_and_in_space():
    validate(BLOCKS, Packing((0, 0, 8), 12, 12))


@pytest.mark.parametrize(
    ("packing", "align", "message"),
    [
        (Packing((0, 4, 8), 12, 12), 1, r"block 1 \(8 bytes at offset 4, .* overlaps block 2"),
        (Packing((0, 0, -4), 8, 8), 1, "block 2 .* is not at 0 or a higher multiple"),
        (Packing((0, 0, 10), 16, 12), 4, "block 2 .* multiple of 4"),
        (Packing((0, 0, 8), 11, 11), 1, "given as 11, but it is 12"),
        (Packing((0, 0, 8), 12, 12), 8, "given as 12, but it is 16"),
        (Packing((0, 0, 8), 12, 13), 1, "lower bound 13"),
        (Packing((0, 0), 8, 8), 1, "2 offsets for 3 blocks"),
    ],
)
def test_faults_are_named(packing, align, message):
    with pytest.raises(InvalidPackingError, match=message):
        validate(BLOCKS, packing, align)


def test_it_agrees_with_comparing_every_pair():
    rng = random.Random(0)
    verdicts = set()
    for _ in range(2000):
        blocks = [*random_blocks(rng, 6, largest=4), Block(0, 9, 0)]
        offsets = tuple(rng.randrange(12) for _ in blocks)
        height = max(offset + block.size for block, offset in zip(blocks, offsets))
        try:
            validate(blocks, Packing(offsets, height, 0))
            sound = True
        except InvalidPackingError:
            sound = False
        assert sound == (not overlaps(blocks, offsets))
        verdicts.add(sound)
    assert verdicts == {True, False}
