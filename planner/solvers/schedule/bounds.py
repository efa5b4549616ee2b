"""Bytes that every order must hold at some step."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from liverange.solvers.schedule.closure import cheapest_closure
from liverange.solvers.schedule.deadline import Deadline
from liverange.solvers.schedule.links import Links


@dataclass(frozen=True, slots=True)
class Cut:
    """The fewest bytes that any order holds while a task runs, and what to run first for that."""

    task: int
    size: int
    before: frozenset[int]

    def regroup(self, order: Sequence[int]) -> list[int]:
        """The order closest to the given one in which the task meets this size."""
        rest = [index for index in order if index not in self.before and index != self.task]
        return [*(index for index in order if index in self.before), self.task, *rest]


class Bound(NamedTuple):
    size: int
    task: int | None
    """The task that needs this much in every order, if one alone does."""


def quick_bound(links: Links) -> Bound:
    """The most that one task's operands, the first step or the last step must hold."""
    sizes, tasks, kept = links.problem.sizes, links.problem.tasks, links.problem.kept

    def own_bytes(index: int) -> int:
        task = tasks[index]
        saved = 0 if kept.issuperset(task.reuses) else sizes[task.reuses[0]]
        return sum(sizes[buffer] for buffer in task.reads) + links.taken[index] - saved

    def beside(index: int, buffers: Iterable[int], total: int) -> int:
        """A task's bytes with a total that already includes these buffers of its own."""
        return own_bytes(index) + total - sum(sizes[buffer] for buffer in buffers)

    inputs, outputs = links.initial + links.unused, sum(sizes[buffer] for buffer in kept)
    first = min(beside(i, task.reads, inputs) for i, task in enumerate(tasks) if not task.after)
    last = min(
        beside(i, kept.intersection(task.reads + task.writes), outputs)
        for i, task in enumerate(tasks)
        if not links.successors[i]
    )
    largest = max(range(len(tasks)), key=own_bytes)
    size = max(own_bytes(largest), first, last)
    return Bound(size, largest if size == own_bytes(largest) else None)


def least_cut(links: Links, task: int, deadline: Deadline) -> Cut:
    """Choose which of the tasks that are free to do so run before this one.

    Its ancestors must and its descendants cannot. Any other costs its results, and a buffer
    is gained back once all of its consumers are chosen: a closure problem, solved exactly.
    Buffers that only the first step holds are not counted.
    """
    problem = links.problem
    earlier = _reach(problem.tasks[task].after, lambda index: problem.tasks[index].after)
    later = _reach([task], links.successors.__getitem__)
    size = links.initial + links.taken[task] + sum(links.left[index] for index in earlier)

    # A gain is a buffer's size, and the consumers that have yet to be chosen for it to die.
    gains = []
    for buffer, consumers in enumerate(links.consumers):
        if consumers and buffer not in problem.kept and later.isdisjoint(consumers):
            if pending := [consumer for consumer in consumers if consumer not in earlier]:
                gains.append((problem.sizes[buffer], pending))
            else:
                size -= problem.sizes[buffer]

    # Only one operand can be overwritten, so each that might be is a case of its own.
    cases = []
    for buffer in problem.tasks[task].reuses:
        pending = [r for r in links.consumers[buffer] if r != task and r not in earlier]
        if buffer not in problem.kept and later.isdisjoint(pending):
            cases.append([*gains, (problem.sizes[buffer], pending)])
            if not pending:  # It costs nothing, so no other case is better.
                del cases[:-1]
                break
    choices = (_choose(links, earlier, case, deadline) for case in cases or [gains])
    change, chosen = min(choices, key=lambda choice: choice[0])
    return Cut(task, size + change, frozenset(earlier | chosen))


def _reach(roots: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    found = set(roots)
    stack = list(found)
    while stack:
        for neighbour in neighbours(stack.pop()):
            if neighbour not in found:
                found.add(neighbour)
                stack.append(neighbour)
    return found


def _choose(
    links: Links, earlier: set[int], gains: list[tuple[int, list[int]]], deadline: Deadline
) -> tuple[int, set[int]]:
    """The tasks to run besides `earlier` that lower the live bytes most, and the change."""
    needs: dict[int, Sequence[int]] = {}

    def find_needs(index: int) -> Sequence[int]:
        needs[index] = [i for i in links.problem.tasks[index].after if i not in earlier]
        return needs[index]

    wanted = _reach((consumer for _, consumers in gains for consumer in consumers), find_needs)
    costs = {index: links.left[index] for index in wanted}
    for number, (size, consumers) in enumerate(gains):
        if len(consumers) == 1:
            costs[consumers[0]] -= size
        else:  # Tasks are never negative, so this item is none of them.
            costs[~number], needs[~number] = -size, consumers
    deadline.check()
    chosen = cheapest_closure(costs, needs, deadline)
    return sum(costs[item] for item in chosen), chosen & wanted
