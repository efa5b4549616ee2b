import itertools
import math
import random
import time

import numpy as np
import pytest

from liverange.solvers.arena.first_fit import first_fit
from liverange.solvers.arena.problem import Block, Packing
from liverange.solvers.arena.sections import Reduction
from liverange.solvers.arena.skyline import skyline
from liverange.solvers.arena.solve import quick_pack

from support.packings import meet, most_alive, overlaps, random_blocks


@pytest.mark.parametrize("align", [1, 4, 7])
def test_quick_packings_are_sound(align):
    rng = random.Random(align)
    for _ in range(100):
        blocks = random_blocks(rng, rng.randint(1, 40), moments=20)
        padded = [b._replace(size=math.ceil(b.size / align) * align) for b in blocks]
        packing = quick_pack(blocks, align)
        assert not overlaps(padded, packing.offsets)
        assert all(offset % align == 0 for offset in packing.offsets)
        assert packing.lower_bound == most_alive(padded)
        assert packing == quick_pack(blocks, align)


def test_first_fit_takes_the_lowest_gap():
    rng = random.Random(0)
    for _ in range(50):
        sections = Reduction.of(random_blocks(rng, 25), 1).sections
        blocks = list(map(Block, sections.lower, sections.upper, sections.size))
        order = rng.sample(range(25), 25)
        offsets = first_fit(sections, np.array(order), math.inf)
        for turn, block in enumerate(order):
            taken = {
                byte
                for other in order[:turn]
                if meet(blocks[block], blocks[other])
                for byte in range(offsets[other], offsets[other] + blocks[other].size)
            }
            size = blocks[block].size
            lowest = next(o for o in range(999) if taken.isdisjoint(range(o, o + size)))
            assert offsets[block] == lowest


def test_nothing_needs_no_room():
    assert quick_pack([]) == Packing((), 0, 0)
    assert quick_pack([Block(0, 5, 0)], 64) == Packing((0,), 0, 0)


def test_sizes_and_times_may_pass_64_bits():
    huge = 2**1100 + 1
    packing = quick_pack([Block(-huge, huge, huge), Block(1, 2, 3), Block(2, 3, 5)])
    assert packing.height == packing.lower_bound == huge + 5


def test_the_nested_lifetimes_of_a_training_step_waste_nothing():
    rng = random.Random(0)
    saved = [Block(step, 6000 - step, rng.randint(100, 999)) for step in range(3000)]
    passing = [Block(step, step + 1, 50) for step in range(6000)]
    assert quick_pack(saved + passing).height == sum(block.size for block in saved) + 50


@pytest.mark.parametrize("block", [Block(0, 1, -1), Block(3, 3, 1), Block(3, 2, 1)])
def test_impossible_blocks_are_refused(block):
    with pytest.raises(ValueError, match="block 1"):
        quick_pack([Block(0, 1, 1), block])


@pytest.mark.parametrize("ticks", [0, 3, 20])
def test_a_skyline_that_runs_out_of_time_is_finished_soundly(ticks, monkeypatch):
    rng = random.Random(ticks)
    for _ in range(50):
        monkeypatch.setattr(time, "monotonic", itertools.count(1).__next__)
        sections = Reduction.of(random_blocks(rng, 40, moments=20), 1).sections
        offsets = skyline(sections, np.arange(len(sections)), ticks)
        blocks = list(map(Block, sections.lower, sections.upper, sections.size))
        assert min(offsets) == 0 and not overlaps(blocks, offsets)
        assert sections.height(offsets) < sum(sections.size)
