"""The replays of PyTorch's allocator, against sums worked here and against the real one."""

import json
from pathlib import Path

import pytest

from liverange.runtimes.pytorch.process import Caching, Expandable
from liverange.runtimes.pytorch.replay import MIB

from support.random_requests import random_requests

# From `benchmarks/cuda_allocators.py --seeds 20 --record`, with torch 2.14.1.
RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())
CACHING, EXPANDABLE = Caching(), Expandable()
REPLAYS = {"caching": CACHING.replay, "expandable": EXPANDABLE.replay}
TOO_SMALL_A_HOLE = [[(0, 100 * MIB, 0), (0, 0, 0), (1, 60 * MIB, 0), (2, 60 * MIB, 0)]]


@pytest.mark.parametrize(("allocator", "seed", "capacity", "real"), RECORDED, ids=str)
def test_random_requests_take_what_the_real_allocator_took(allocator, seed, capacity, real):
    found = REPLAYS[allocator]([random_requests(seed)]).within(capacity or float("inf"))
    if capacity is None:
        assert list(found) == real
    else:
        assert (found and found.allocated) == (real and real[0])


def test_the_record_has_runs_that_failed_and_runs_that_gave_memory_back():
    limited = [real for _, _, capacity, real in RECORDED if capacity]
    assert 10 < limited.count(None) < len(limited) - 10


def test_a_hole_that_is_too_small_stays_reserved_unless_segments_expand():
    assert CACHING.replay(TOO_SMALL_A_HOLE).unlimited == (120 * MIB, 160 * MIB)
    assert EXPANDABLE.replay(TOO_SMALL_A_HOLE).unlimited == (120 * MIB, 120 * MIB)


def test_each_stream_has_its_own_pool():
    one, two = ([[(0, 30 * MIB, 0), (0, 0, 0), (1, 30 * MIB, s)]] for s in (0, 1))
    assert (CACHING.replay(one).unlimited.reserved, CACHING.replay(two).unlimited.reserved) == (
        30 * MIB,
        60 * MIB,
    )


def test_a_job_runs_in_less_than_it_reserves_where_a_whole_segment_is_free():
    growing = [[(0, 400 * MIB, 0), (0, 0, 0), (1, 500 * MIB, 0)]]
    replay = CACHING.replay(growing)
    unlimited, least = replay.unlimited, replay.least_capacity()
    assert unlimited.reserved == 900 * MIB
    assert 500 * MIB <= least <= 503 * MIB


def test_what_a_step_keeps_is_made_once():
    assert CACHING.replay([[(0, 30 * MIB, 0)]] * 3).unlimited == (30 * MIB, 30 * MIB)


@pytest.mark.parametrize("allocator", REPLAYS)
def test_a_replay_from_checkpoints_equals_one_from_the_start(allocator):
    runs = [random_requests(seed, 700) for seed in range(2)]
    shared = REPLAYS[allocator](runs)
    low, high = shared.unlimited
    for capacity in (low + (high - low) * part // 16 for part in (8, 12, 2, 15, 0, 5, 10, 9)):
        assert shared.within(capacity) == REPLAYS[allocator](runs).within(capacity)
