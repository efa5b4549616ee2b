from dataclasses import replace
from itertools import count

import pytest

from liverange.solvers.schedule import deadline, search
from liverange.solvers.schedule.beam import BackwardBeam, ForwardBeam
from liverange.solvers.schedule.bounds import least_cut, quick_bound
from liverange.solvers.schedule.deadline import Deadline
from liverange.solvers.schedule.heuristics import depth_first
from liverange.solvers.schedule.links import Links
from liverange.solvers.schedule.problem import Problem, Task
from liverange.solvers.schedule.search import best_schedule
from liverange.solvers.schedule.timeline import Timeline
from liverange.support.progress import listening

from support.ordering import (
    held,
    least_peak,
    random_problem,
    reachable_sets,
    ready_tasks,
    steps_of,
)

NEVER = Deadline(float("inf"))


@pytest.fixture(scope="module")
def solved():
    problems = [random_problem(seed, 1 + seed % 11, reach=2 + seed % 7) for seed in range(500)]
    return [(problem, least_peak(problem)) for problem in problems]


def test_the_search_proves_the_optimum_of_brute_force(solved):
    improved = 0
    for problem, least in solved:
        found = best_schedule(problem, 60)
        steps = steps_of(problem, found.order)
        assert max(steps) == found.peak == found.lower_bound == least
        assert found.optimal
        assert steps[found.order.index(found.floor_task)] == least
        given = tuple(range(len(problem.tasks)))
        assert (found.order == given) == (max(steps_of(problem, given)) == least)
        improved += found.order != given
    assert improved > 150


def test_bounds_hold_whenever_the_time_runs_out(solved, monkeypatch):
    monkeypatch.setattr(deadline, "monotonic", count().__next__)
    monkeypatch.setattr(search, "_SHORTEST_SPAN", 4)
    for number, (problem, least) in enumerate(solved):
        given = max(steps_of(problem, range(len(problem.tasks))))
        for ticks in (0, number % 20, number):
            found = best_schedule(problem, ticks)
            assert found.lower_bound <= least <= found.peak <= given
            assert found.peak == max(steps_of(problem, found.order))


@pytest.mark.parametrize("direction", [ForwardBeam, BackwardBeam])
def test_safe_tasks_and_detours_lose_no_order(solved, direction):
    for problem, least in solved:
        links = Links(problem)
        beam = direction(links, NEVER)
        order, impossible = beam.search(least, 10**6)
        assert not impossible
        assert beam.search(least - 1, 10**6).order is None
        assert not beam.search(least, 1).impossible
        if direction is ForwardBeam or not links.unused:
            assert max(steps_of(problem, order)) == least
            assert beam.search(least - 1, 10**6).impossible


def test_a_cut_is_the_least_that_its_task_can_run_with(solved):
    for problem, least in solved[:250]:
        links, sets = Links(problem), reachable_sets(problem)
        assert quick_bound(links).size <= least
        for task in range(len(problem.tasks)):
            sizes = {
                done: held(problem, done, task) - (0 if done else links.unused)
                for done in sets
                if task in ready_tasks(problem, done)
            }
            cut = least_cut(links, task, NEVER)
            assert cut.size == sizes[cut.before] == min(sizes.values())
            assert steps_of(problem, cut.regroup(range(len(problem.tasks))))


def test_every_order_has_run_the_same_tasks_at_a_block_edge(solved):
    inner = 0
    for problem, _ in solved:
        lengths = [len(done) for done in reachable_sets(problem)]
        edges = Timeline(Links(problem), depth_first(problem)).block_edges()
        assert all(lengths.count(edge) == 1 for edge in edges)
        inner += len(edges) > 2
    assert inner > 50


def test_reordering_an_excerpt_moves_the_whole_by_the_same_bytes():
    for seed in range(200):
        problem = random_problem(seed, tasks=16)
        timeline = Timeline(Links(problem), depth_first(problem))
        for span in (range(seed % 5, 9), range(6, 16 - seed % 3)):
            part = timeline.excerpt(span)
            base = timeline.steps[span.start] - held(part, set(), 0)
            order = depth_first(part)
            timeline.rearrange(span, order, [base + size for size in steps_of(part, order)])
            assert timeline.steps == steps_of(problem, timeline.order)
            assert timeline.peak_step == timeline.steps.index(max(timeline.steps))


def stack(layers):
    """Layers of three branches that widen to 10 bytes and narrow to 1, written side by side."""
    sizes, tasks = [1], []

    def add(size, *reads):
        tasks.append(Task(reads, (len(sizes),), tuple(buffer - 1 for buffer in reads if buffer)))
        sizes.append(size)
        return len(sizes) - 1

    x = 0
    for _ in range(layers):
        wide = [add(10, x) for _ in range(3)]
        x = add(1, *[add(1, branch) for branch in wide])
    return Problem(tuple(sizes), tuple(tasks), frozenset({x}))


def test_a_deep_stack_is_solved_and_proven():
    found = best_schedule(stack(2000), 60)
    # The last branch: its wide and narrow results, and the two narrow ones before it.
    assert (found.peak, found.optimal) == (10 + 1 + 2, True)


def test_a_start_competes_even_without_time():
    problem = stack(3)
    assert best_schedule(problem, 0).peak == 31
    assert best_schedule(problem, 0, [depth_first(problem)]).peak == 13


def test_ctrl_c_ends_the_search_with_the_best_so_far():
    problem, reports = random_problem(1, tasks=300, reach=60), []

    def interrupt(text):
        reports.append(text)
        if len(reports) == 8:
            raise KeyboardInterrupt

    with listening(interrupt):
        found = best_schedule(problem, 60)
    assert len(reports) == 8
    assert f"peak {found.peak:,} bytes" in reports[-1]
    assert found.peak == max(steps_of(problem, found.order)) < max(steps_of(problem, range(300)))


def test_sizes_past_64_bits_stay_exact():
    problem = stack(2)
    huge = replace(problem, sizes=tuple(size * (2**70 + 1) for size in problem.sizes))
    assert best_schedule(huge, 60).peak == 13 * (2**70 + 1)


def test_without_tasks_the_inputs_are_the_peak():
    found = best_schedule(Problem((3, 4), ()), 1)
    assert (found.order, found.peak, found.optimal, found.floor_task) == ((), 7, True, None)
