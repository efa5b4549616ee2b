import pytest

from liverange.solvers.schedule.heuristics import breadth_first, depth_first, greedy
from liverange.solvers.schedule.links import Links
from liverange.solvers.schedule.problem import Problem, Task

from support.ordering import random_problem, ready_tasks, steps_of

# Two branches that each widen and then narrow, written down side by side.
BRANCHES = Problem(
    sizes=(1, 20, 10, 2, 2, 1),
    tasks=(
        Task(reads=(0,), writes=(1,)),
        Task(reads=(0,), writes=(2,)),
        Task(reads=(2,), writes=(4,), after=(1,)),
        Task(reads=(1,), writes=(3,), after=(0,)),
        Task(reads=(3, 4), writes=(5,), after=(3, 2)),
    ),
    kept=frozenset({5}),
)


def test_each_heuristic_walks_two_branches_its_own_way():
    assert depth_first(BRANCHES) == (0, 3, 1, 2, 4)
    assert breadth_first(BRANCHES) == (0, 1, 2, 3, 4)
    assert greedy(BRANCHES) == (1, 2, 0, 3, 4)


@pytest.mark.parametrize("heuristic", [depth_first, breadth_first, greedy])
def test_orders_are_valid_and_scored_as_defined(heuristic):
    for seed in range(200):
        problem = random_problem(seed, tasks=seed % 14)
        order = heuristic(problem)
        assert Links(problem).profile(order) == steps_of(problem, order)


def test_greedy_always_leaves_the_fewest_bytes():
    def alive(problem, done):
        rest = [task for index, task in enumerate(problem.tasks) if index not in done]
        needed = problem.kept | {buffer for task in rest for buffer in task.reads}
        unwritten = {buffer for task in rest for buffer in task.writes}
        return sum(problem.sizes[buffer] for buffer in needed - unwritten)

    for seed in range(200):
        problem, done = random_problem(seed, tasks=12), set()
        for index in greedy(problem):
            options = ready_tasks(problem, done)
            assert index == min(options, key=lambda option: alive(problem, done | {option}))
            done.add(index)


@pytest.mark.parametrize("heuristic", [depth_first, breadth_first, greedy])
def test_a_long_chain_needs_no_recursion(heuristic):
    tasks = (Task(), *(Task(after=(index,)) for index in range(5000)))
    assert heuristic(Problem((), tasks)) == tuple(range(5001))
