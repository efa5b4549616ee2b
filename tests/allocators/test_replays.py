"""The replays of PyTorch's allocator, against sums worked here and against the real one."""

import json
from pathlib import Path

import pytest

from liverange.runtimes.pytorch import caching, expandable
from liverange.runtimes.pytorch.allocator import MIB, Replay, Requests, least_capacity

from support.random_requests import random_requests

# From `benchmarks/cuda_allocators.py --seeds 20 --record`, with torch 2.14.1.
RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())
REPLAYS = {"caching": caching.replay, "expandable": expandable.replay}
TOO_SMALL_A_HOLE = Requests([(0, 100 * MIB, 0), (0, 0, 0), (1, 60 * MIB, 0), (2, 60 * MIB, 0)], [])


@pytest.mark.parametrize(("allocator", "seed", "capacity", "real"), RECORDED, ids=str)
def test_random_requests_take_what_the_real_allocator_took(allocator, seed, capacity, real):
    found = REPLAYS[allocator](Requests(random_requests(seed), []), capacity)
    if capacity is None:
        assert list(found) == real
    else:
        assert (found and found.allocated) == (real and real[0])


def test_the_record_has_runs_that_failed_and_runs_that_gave_memory_back():
    limited = [real for _, _, capacity, real in RECORDED if capacity]
    assert 10 < limited.count(None) < len(limited) - 10


def test_a_hole_that_is_too_small_stays_reserved_unless_segments_expand():
    assert caching.replay(TOO_SMALL_A_HOLE) == Replay(120 * MIB, 160 * MIB)
    assert expandable.replay(TOO_SMALL_A_HOLE) == Replay(120 * MIB, 120 * MIB)


def test_each_stream_has_its_own_pool():
    one, two = (Requests([(0, 30 * MIB, 0), (0, 0, 0), (1, 30 * MIB, s)], []) for s in (0, 1))
    assert (caching.replay(one).reserved, caching.replay(two).reserved) == (30 * MIB, 60 * MIB)


def test_a_job_runs_in_less_than_it_reserves_where_a_whole_segment_is_free():
    growing = Requests([(0, 400 * MIB, 0), (0, 0, 0), (1, 500 * MIB, 0)], [])
    unlimited = caching.replay(growing)
    least = least_capacity(lambda size: caching.replay(growing, size) is not None, unlimited)
    assert unlimited.reserved == 900 * MIB
    assert 500 * MIB <= least <= 503 * MIB


def test_what_a_step_keeps_is_made_once():
    assert caching.replay(Requests([], [(0, 30 * MIB, 0)])) == Replay(30 * MIB, 30 * MIB)
