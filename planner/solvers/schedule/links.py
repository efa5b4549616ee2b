"""A problem's edges in the other direction, and the bytes that an order of its tasks holds."""

from collections.abc import Sequence

from liverange.solvers.schedule.problem import Problem


class Links:
    """Each buffer's consumers and each task's successors, computed once for a problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.consumers: list[list[int]] = [[] for _ in problem.sizes]
        self.writer: list[int | None] = [None] * len(problem.sizes)
        self.successors: list[list[int]] = [[] for _ in problem.tasks]
        for index, task in enumerate(problem.tasks):
            for buffer in task.reads:
                self.consumers[buffer].append(index)
            for buffer in task.writes:
                self.writer[buffer] = index
            for earlier in task.after:
                self.successors[earlier].append(index)

        self.taken = [task.scratch for task in problem.tasks]
        """Bytes that each task takes while it runs, unless it works in place."""
        self.left = [0] * len(problem.tasks)
        """Bytes of each task's results that outlive its step."""
        self.initial = 0
        """Bytes of input buffers that are read or kept."""
        self.unused = 0
        """Bytes of input buffers that nothing reads, which only the first step holds."""
        for buffer, (size, writer) in enumerate(zip(problem.sizes, self.writer)):
            lasts = bool(self.consumers[buffer]) or buffer in problem.kept
            if writer is not None:
                self.taken[writer] += size
                self.left[writer] += size if lasts else 0
            elif lasts:
                self.initial += size
            else:
                self.unused += size

    def profile(self, order: Sequence[int]) -> list[int]:
        """The bytes held at each step of a valid order."""
        sizes, tasks, kept = self.problem.sizes, self.problem.tasks, self.problem.kept
        unread = [len(consumers) for consumers in self.consumers]
        live, steps = self.initial, []
        for index in order:
            task = tasks[index]
            step, saved = live + self.taken[index], 0
            for buffer in task.reads:
                unread[buffer] -= 1
                if not unread[buffer] and buffer not in kept:
                    live -= sizes[buffer]
            for buffer in task.reuses:
                if not unread[buffer] and buffer not in kept:
                    saved = sizes[buffer]
            live += self.left[index]
            steps.append(step - saved)
        if steps:
            steps[0] += self.unused
        return steps

    def peak(self, order: Sequence[int]) -> int:
        return max(self.profile(order), default=0)
