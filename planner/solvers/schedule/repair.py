"""One attempt, of bounded effort, to lower the peak of a small problem's own order."""

from collections.abc import Sequence
from dataclasses import dataclass

from liverange.solvers.schedule.beam import BackwardBeam, Beam, ForwardBeam
from liverange.solvers.schedule.bounds import least_cut
from liverange.solvers.schedule.deadline import Deadline
from liverange.solvers.schedule.links import Links
from liverange.solvers.schedule.problem import Problem

_PROBES = 4


@dataclass(frozen=True, slots=True)
class Repair:
    """Bytes count from the old peak, so they hold wherever the problem was cut from."""

    order: Sequence[int] | None
    """A better order, if one was found."""
    steps: Sequence[int]
    """What each of its steps holds, less the old peak."""
    most_saved: int
    """No order lowers the peak by more."""


def height(steps: list[int]) -> tuple[int, int]:
    """What a repair must lower: the peak, or else the number of steps that reach it."""
    peak = max(steps)
    return peak, steps.count(peak)


def repair(problem: Problem, wanted: int, width: int, deadline: Deadline) -> Repair:
    """Lower the peak, if possible by the `wanted` bytes, with beams of this width."""
    links = Links(problem)
    given = range(len(problem.tasks))
    steps = links.profile(given)
    peak = max(steps)

    def result(order: Sequence[int] | None, bound: int) -> Repair:
        changes = [step - peak for step in links.profile(order or ())]
        return Repair(order, changes, peak - bound)

    cut = least_cut(links, steps.index(peak), deadline)
    if cut.size == peak:
        return result(None, peak)
    regrouped = cut.regroup(given)
    if height(links.profile(regrouped)) < height(steps):
        return result(regrouped, cut.size)

    aim = max(peak - wanted, cut.size)
    for direction in (BackwardBeam, ForwardBeam):
        beam = direction(links, deadline)
        order, impossible = beam.search(peak - 1, width)
        if order:
            return result(_descend(beam, links, order, aim, width), cut.size)
        if impossible:
            return result(None, peak)
    return result(None, cut.size)


def _descend(beam: Beam, links: Links, order: list[int], aim: int, width: int) -> list[int]:
    """Try the target peak first and then bisect, so as not to gain a few bytes at a time."""
    budget = aim
    for _ in range(_PROBES):
        if links.peak(order) <= aim:
            break
        if found := beam.search(budget, width).order:
            order = found
        else:
            aim = budget + 1
        budget = (aim + links.peak(order)) // 2
    return order
