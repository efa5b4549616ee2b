import math
import random

import pytest

from liverange.solvers.arena import improve
from liverange.solvers.arena.exact import ExactSearch
from liverange.solvers.arena.problem import Block
from liverange.solvers.arena.sections import Reduction
from liverange.solvers.arena.solve import quick_height, quick_pack, search_packing
from liverange.support.progress import listening

from support.packings import fits, jigsaw, least_height, level_blocks, most_alive, overlaps

AMPLE = 600


@pytest.fixture(scope="module")
def solved():
    """Small full problems with their best heights. Many have none as low as their load."""
    rng = random.Random(0)
    problems = [level_blocks(rng, rng.randint(8, 18), rng.randint(8, 14), 4) for _ in range(500)]
    answers = [(blocks, least_height(blocks)) for blocks in problems]
    assert sum(best > most_alive(blocks) for blocks, best in answers) >= 15
    return answers


def test_the_search_finds_and_proves_what_brute_force_finds(solved):
    for blocks, best in solved:
        packing = search_packing(blocks, time_limit=AMPLE)
        assert packing.height == packing.lower_bound == best, blocks
        assert not overlaps(blocks, packing.offsets)


def test_the_exact_search_is_complete_under_any_ranking(solved):
    rng = random.Random(1)
    for blocks, best in solved:
        reduction = Reduction.of(blocks, 1)
        sections, best = reduction.sections, best // reduction.unit
        search = ExactSearch(sections)
        cut = list(map(Block, sections.lower, sections.upper, sections.size))
        for capacity in (best - 1, best, best + 1):
            weights = [rng.uniform(0, 20) for _ in blocks]
            failures = [rng.uniform(1, 9) for _ in range(sections.count)]
            offsets = search.run(capacity, weights, failures, 10**9, math.inf)
            assert (offsets is not None) == (capacity >= best), blocks
            if offsets:
                assert not overlaps(cut, offsets)
                assert max(offsets + sections.size) <= capacity


def test_pieces_side_by_side_over_a_shared_block_are_solved_apart(solved):
    chosen = solved[:60]
    blocks = [
        Block(block.lower + 30 * at, block.upper + 30 * at, block.size)
        for at, (piece, _) in enumerate(chosen)
        for block in piece
    ]
    packing = search_packing([*blocks, Block(0, 1800, 3)], time_limit=AMPLE)
    assert packing.height == packing.lower_bound == 3 + max(best for _, best in chosen)


def test_sizes_past_64_bits_are_searched_exactly(solved):
    blocks, best = next((b, best) for b, best in solved if best > most_alive(b))
    # The lone byte keeps the sizes from having a common divisor.
    scaled = [block._replace(size=block.size << 70) for block in blocks] + [Block(50, 51, 1)]
    packing = search_packing(scaled, time_limit=AMPLE)
    assert packing.height == packing.lower_bound == best << 70


def test_a_capacity_that_cannot_be_met_still_gives_the_best(solved):
    blocks, best = next((b, best) for b, best in solved if best > most_alive(b))
    assert not fits(blocks, best - 1)
    packing = search_packing(blocks, capacity=best - 1, time_limit=AMPLE)
    assert packing.height == packing.lower_bound == best


@pytest.mark.parametrize("seed", range(3))
def test_a_jigsaw_that_defeats_greedy_packing_is_put_together(seed):
    blocks = jigsaw(seed, 80)
    assert quick_pack(blocks).height > 1024
    assert search_packing(blocks, time_limit=AMPLE).height == 1024


def test_it_stops_at_the_first_packing_within_the_capacity():
    blocks = jigsaw(0, 80)
    quick = quick_pack(blocks)
    assert search_packing(blocks, capacity=quick.height, time_limit=AMPLE) == quick
    assert search_packing(blocks, capacity=quick.height - 1, time_limit=AMPLE).height < quick.height


def test_pieces_too_large_for_the_exact_search_still_improve(monkeypatch):
    monkeypatch.setattr(improve, "MOST_EXACT_BLOCKS", 0)
    blocks = jigsaw(0, 200)
    lower = quick_pack(blocks).height - 1
    assert search_packing(blocks, capacity=lower, time_limit=AMPLE).height <= lower


def test_with_no_time_it_gives_the_quick_packing():
    blocks = jigsaw(0, 200)
    assert search_packing(blocks, time_limit=0) == quick_pack(blocks)


def test_ctrl_c_gives_the_best_so_far():
    blocks, reports = jigsaw(0, 300), []

    def interrupt(text):
        reports.append(text)
        if len(reports) == 12:
            raise KeyboardInterrupt

    with listening(interrupt):
        packing = search_packing(blocks, time_limit=AMPLE)
    assert len(reports) == 12
    assert f"{packing.height:,} bytes so far" in reports[-1]
    assert not overlaps(blocks, packing.offsets)


@pytest.mark.parametrize("align", [1, 16])
def test_the_quick_height_is_that_of_a_packing_that_was_checked(align):
    rng = random.Random(align)
    for count in (0, 1, 40, 300):
        lowers = [rng.randrange(60) for _ in range(count)]
        uppers = [lower + rng.randint(1, 12) for lower in lowers]
        sizes = [rng.randrange(200) for _ in lowers]
        checked = quick_pack(list(map(Block, lowers, uppers, sizes)), align)
        assert quick_height(lowers, uppers, sizes, align) == checked.height
