"""The search for the order with the lowest peak, and for a proof that none is lower.

It works on the step that holds the peak. A minimum cut gives the fewest bytes that this task
can run with, which is a lower bound and often shows the way to an order that meets it. Failing
that, it repairs ever longer stretches around the step, with ever wider beams.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from heapq import nlargest

from liverange.solvers.schedule.bounds import Bound, least_cut, quick_bound
from liverange.solvers.schedule.deadline import Deadline, OutOfTime
from liverange.solvers.schedule.heuristics import breadth_first, depth_first, greedy
from liverange.solvers.schedule.links import Links
from liverange.solvers.schedule.problem import Problem
from liverange.solvers.schedule.repair import height, repair
from liverange.solvers.schedule.timeline import Timeline
from liverange.support.progress import report_progress

_WIDTHS = (1, 4, 16, 64, 256, 1024, 4096, 16384, 65536)
_SHORTEST_SPAN = 32
_LONGEST_SPAN = 4096  # A beam's sets are bit masks, which get slow beyond this.


@dataclass(frozen=True, slots=True)
class Schedule:
    order: tuple[int, ...]
    peak: int
    lower_bound: int
    """No order has a lower peak than this."""
    floor_task: int | None
    """The task that sets the bound, if one does. In an optimal order it holds the peak."""

    @property
    def optimal(self) -> bool:
        return self.peak == self.lower_bound


def best_schedule(
    problem: Problem, time_limit: float, starts: Iterable[Sequence[int]] = ()
) -> Schedule:
    """The best order found in `time_limit` seconds, or by the time of a Ctrl-C.

    The problem's own order and the valid orders in `starts` always compete, and the problem's
    own is returned unless another has a lower peak.
    """
    if not problem.tasks:
        return Schedule((), sum(problem.sizes), sum(problem.sizes), None)
    deadline = Deadline(time_limit)
    links = Links(problem)
    given = min((range(len(problem.tasks)), *starts), key=links.peak)
    search = _Search(links, given, deadline)
    with suppress(OutOfTime, KeyboardInterrupt):
        search.run()

    # Scored afresh, since an interrupt may have come in the middle of the bookkeeping.
    order = tuple(min((given, search.timeline.order), key=links.peak))
    steps = links.profile(order)
    peak, (bound, task) = max(steps), search.bound
    if peak == bound and (task is None or steps[order.index(task)] != peak):
        task = order[steps.index(peak)]
    return Schedule(order, peak, bound, task)


class _Search:
    def __init__(self, links: Links, order: Sequence[int], deadline: Deadline) -> None:
        self.timeline = Timeline(links, order)
        self.bound = quick_bound(links)
        self._links, self._deadline = links, deadline
        self._tasks_cut: set[int] = set()
        self._repair = lru_cache(maxsize=64)(repair)  # A repeated layer is solved once.

    def run(self) -> None:
        if self._is_open():
            self._cut_highest(1)
        for heuristic in (depth_first, greedy, breadth_first):
            if not self._is_open():
                return
            self._offer(heuristic(self._links.problem))
        edges = self.timeline.block_edges()
        for width in _WIDTHS:
            while self._is_open():
                regrouped = self._cut_highest(width)
                repaired = False
                while self._is_open() and self._repair_peak(edges, width):
                    repaired = True
                if not repaired and not regrouped:
                    break

    def _is_open(self) -> bool:
        """Whether a better order may exist. Ends the search if the time is up."""
        peak, bound = self.timeline.peak, self.bound.size
        if peak > bound:
            self._deadline.check()
            report_progress(f"Searching orders: peak {peak:,} bytes, lower bound {bound:,}")
        return peak > bound

    def _offer(self, order: Sequence[int]) -> bool:
        better = height(self._links.profile(order)) < height(self.timeline.steps)
        if better:
            self.timeline = Timeline(self._links, order)
        return better

    def _raise_bound(self, size: int, task: int | None) -> None:
        if size > self.bound.size:
            self.bound = Bound(size, task)

    def _cut_highest(self, count: int) -> bool:
        """Bound the tasks of the highest steps. Says whether a cut gave a better order."""
        order, steps, peak = self.timeline.order, self.timeline.steps, self.timeline.peak
        for step in nlargest(count, range(len(order)), key=steps.__getitem__):
            task = order[step]
            if steps[step] <= self.bound.size or task in self._tasks_cut:
                continue
            cut = least_cut(self._links, task, self._deadline)
            self._raise_bound(cut.size, task)
            if cut.size < steps[step] == peak and self._offer(cut.regroup(order)):
                return True
            self._tasks_cut.add(task)
        return False

    def _repair_peak(self, edges: list[int], width: int) -> bool:
        """Try to lower the first step that holds the peak, within its block."""
        timeline = self.timeline
        step, peak = timeline.peak_step, timeline.peak
        edge = bisect_right(edges, step)
        block = range(edges[edge - 1], edges[edge])
        wanted = peak - self.bound.size
        for span in _spans(step, block):
            found = self._repair(timeline.excerpt(span), wanted, width, self._deadline)
            if span == block:  # Every order runs these tasks together, so their limit is general.
                self._raise_bound(peak - found.most_saved, None)
            if found.order:
                timeline.rearrange(span, found.order, [peak + change for change in found.steps])
                return True
        return False


def _spans(step: int, block: range) -> Iterator[range]:
    """Stretches around a step that double in length, up to its whole block."""
    length = _SHORTEST_SPAN
    while length <= _LONGEST_SPAN:
        if length >= len(block):
            yield block
            return
        yield range(max(block.start, step - length // 2), min(block.stop, step + length // 2))
        length *= 2
