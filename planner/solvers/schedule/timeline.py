"""An order under repair, from which a stretch of steps can be taken as a problem of its own."""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from itertools import accumulate

from liverange.solvers.schedule.links import Links
from liverange.solvers.schedule.problem import Problem, Task


class Timeline:
    def __init__(self, links: Links, order: Sequence[int]) -> None:
        self.links = links
        self.order = list(order)
        self.steps = links.profile(order)
        self._position = [0] * len(order)
        for step, index in enumerate(order):
            self._position[index] = step
        self._highest: list[tuple[int, int]] = []
        self._rank_steps()

    def _rank_steps(self) -> None:
        self._highest = [(-size, step) for step, size in enumerate(self.steps)]
        heapify(self._highest)

    @property
    def peak_step(self) -> int:
        """The first step that holds the peak. Entries from before a repair are dropped here."""
        while self.steps[self._highest[0][1]] != -self._highest[0][0]:
            heappop(self._highest)
        return self._highest[0][1]

    @property
    def peak(self) -> int:
        return self.steps[self.peak_step]

    def excerpt(self, span: range) -> Problem:
        """These steps' tasks, in their present order, and the buffers that they touch.

        Whatever order they run in, the other steps stay as they are, and the other buffers add
        the same number of bytes to each of these. Repeats of a layer give equal problems.
        """
        problem, position = self.links.problem, self._position
        numbers: dict[int, int] = {}

        def renumber(buffers: tuple[int, ...]) -> tuple[int, ...]:
            return tuple([numbers.setdefault(buffer, len(numbers)) for buffer in buffers])

        tasks = []
        for step in span:
            task = problem.tasks[self.order[step]]
            after = tuple([position[i] - span.start for i in task.after if position[i] in span])
            reads, writes = renumber(task.reads), renumber(task.writes)
            tasks.append(Task(reads, writes, after, task.scratch, renumber(task.reuses)))
        kept = frozenset(
            number
            for buffer, number in numbers.items()
            if buffer in problem.kept
            or any(position[i] >= span.stop for i in reversed(self.links.consumers[buffer]))
        )
        sizes = [problem.sizes[buffer] for buffer in numbers]
        if span.start == 0:
            sizes.append(self.links.unused)
        return Problem(tuple(sizes), tuple(tasks), kept)

    def rearrange(self, span: range, order: Sequence[int], steps: Sequence[int]) -> None:
        """Run a span in an order of its excerpt, which then holds these bytes."""
        tasks = [self.order[span.start + index] for index in order]
        self.order[span.start : span.stop] = tasks
        self.steps[span.start : span.stop] = steps
        for step, index, size in zip(span, tasks, steps):
            self._position[index] = step
            heappush(self._highest, (-size, step))
        if len(self._highest) > 4 * len(self.order):
            self._rank_steps()

    def block_edges(self) -> list[int]:
        """The steps at which every valid order has run the same set of tasks, ends included.

        They lie on both sides of each task that all the others precede or follow.
        """
        count, position, links = len(self.order), self._position, self.links
        first_successor = [
            min((position[i] for i in links.successors[index]), default=count)
            for index in self.order
        ]
        last_predecessor = [
            max((position[i] for i in links.problem.tasks[index].after), default=-1)
            for index in self.order
        ]
        ahead = list(accumulate(first_successor, max, initial=0))
        behind = list(accumulate(reversed(last_predecessor), min, initial=count))[::-1]
        fixed = [step for step in range(count) if ahead[step] <= step <= behind[step + 1]]
        return sorted({0, count, *fixed, *(step + 1 for step in fixed)})
