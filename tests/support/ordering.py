"""Random ordering problems, and their answers by definition and by brute force."""

import random
from functools import cache

from liverange.solvers.schedule.problem import Problem, Task


def random_problem(seed, tasks=8, reach=6):
    """Has views, reuse, scratch, ordering edges, and kept, unread and unwritten buffers."""
    rng = random.Random(seed)
    choices = rng.choice([(1, 2), (0, 1, 4, 4, 9), (1, 8, 8, 64, 64, 100), range(1, 30)])
    sizes = [rng.choice(choices) for _ in range(rng.randint(0, 3))]
    writer, made = {}, []
    for index in range(tasks):
        recent = range(len(sizes))[-reach:]
        reads = rng.sample(recent, min(len(recent), rng.choice([0, 1, 1, 1, 2, 2, 3])))
        after = {writer[buffer] for buffer in reads if buffer in writer}
        if index and rng.random() < 0.15:
            after.add(rng.randrange(index))
        results = [rng.choice(choices) for _ in range(rng.choice([0, 1, 1, 1, 1, 1, 2]))]
        reuses = []
        if reads and results and rng.random() < 0.4:
            results[0] = sizes[reads[0]]
            reuses = [buffer for buffer in reads if sizes[buffer] == results[0]]
        writes = range(len(sizes), len(sizes) + len(results))
        writer.update(dict.fromkeys(writes, index))
        sizes += results
        scratch = rng.choice(choices) if rng.random() < 0.25 else 0
        made.append(Task(tuple(reads), tuple(writes), tuple(sorted(after)), scratch, tuple(reuses)))
    kept = frozenset(buffer for buffer in range(len(sizes)) if rng.random() < 0.12)
    return Problem(tuple(sizes), tuple(made), kept)


def held(problem, done, index):
    """The bytes alive while task `index` runs after the set `done`, by the definition."""
    task = problem.tasks[index]
    rest = [other for i, other in enumerate(problem.tasks) if i not in done and i != index]
    unwritten = {buffer for other in rest for buffer in other.writes}
    needed_later = problem.kept | {buffer for other in rest for buffer in other.reads}
    alive = {*needed_later, *task.reads, *task.writes} if done else set(range(len(problem.sizes)))
    total = sum(problem.sizes[buffer] for buffer in alive - unwritten) + task.scratch
    in_place = any(buffer not in needed_later for buffer in task.reuses)
    return total - (problem.sizes[task.writes[0]] if in_place else 0)


def steps_of(problem, order):
    """Checks that the order is valid, and gives the bytes at each of its steps."""
    assert sorted(order) == list(range(len(problem.tasks)))
    done, steps = set(), []
    for index in order:
        assert done.issuperset(problem.tasks[index].after)
        steps.append(held(problem, done, index))
        done.add(index)
    return steps


def ready_tasks(problem, done):
    return [
        index
        for index, task in enumerate(problem.tasks)
        if index not in done and done.issuperset(task.after)
    ]


def reachable_sets(problem):
    """Every set of tasks that some valid order starts with."""
    found = [frozenset()]
    seen = set(found)
    for done in found:
        fresh = {done | {index} for index in ready_tasks(problem, done)} - seen
        seen |= fresh
        found.extend(fresh)
    return found


def least_peak(problem):
    """The least peak over all valid orders."""

    @cache
    def rest(done):
        options = ready_tasks(problem, done)
        return min((max(held(problem, done, i), rest(done | {i})) for i in options), default=0)

    return rest(frozenset())
