"""Orders that take one pass to find. Ties go to the task that comes first in the problem."""

from heapq import heapify, heappop, heappush

from liverange.solvers.schedule.links import Links
from liverange.solvers.schedule.problem import Problem


def depth_first(problem: Problem) -> tuple[int, ...]:
    """Work back from each final task, finishing one operand before starting the next."""
    tasks = problem.tasks
    awaited = {earlier for task in tasks for earlier in task.after}
    seen = [False] * len(tasks)
    order = []
    for final in range(len(tasks)):
        if final in awaited:
            continue
        stack = [(final, iter(tasks[final].after))]
        while stack:
            for earlier in stack[-1][1]:
                if not seen[earlier]:
                    seen[earlier] = True
                    stack.append((earlier, iter(tasks[earlier].after)))
                    break
            else:
                order.append(stack.pop()[0])
    return tuple(order)


def breadth_first(problem: Problem) -> tuple[int, ...]:
    """Run the tasks level by level, each as soon as all that it waits for has had a turn."""
    levels: list[int] = []
    for task in problem.tasks:
        levels.append(1 + max((levels[earlier] for earlier in task.after), default=0))
    return tuple(sorted(range(len(levels)), key=levels.__getitem__))


def greedy(problem: Problem) -> tuple[int, ...]:
    """Always run the ready task that leaves the fewest bytes alive."""
    links = Links(problem)
    waiting = [len(task.after) for task in problem.tasks]
    unread = [len(consumers) for consumers in links.consumers]
    done = [False] * len(problem.tasks)
    growth = list(links.left)
    for buffer, consumers in enumerate(links.consumers):
        if len(consumers) == 1 and buffer not in problem.kept:
            growth[consumers[0]] -= problem.sizes[buffer]

    # A task's growth only falls, so its newest entry in the heap comes out before the stale ones.
    ready = [(growth[index], index) for index, count in enumerate(waiting) if not count]
    heapify(ready)
    order = []
    while ready:
        _, index = heappop(ready)
        if done[index]:
            continue
        done[index] = True
        order.append(index)
        for buffer in problem.tasks[index].reads:
            unread[buffer] -= 1
            if unread[buffer] == 1 and buffer not in problem.kept:
                last = next(consumer for consumer in links.consumers[buffer] if not done[consumer])
                growth[last] -= problem.sizes[buffer]
                if not waiting[last]:
                    heappush(ready, (growth[last], last))
        for later in links.successors[index]:
            waiting[later] -= 1
            if not waiting[later]:
                heappush(ready, (growth[later], later))
    return tuple(order)
