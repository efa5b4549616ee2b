"""The one search of layouts, for training and for serving.

A `LayoutProblem` gives candidates as a tree, which is opened only where the search looks. Each node
has a cost and a lower bound on the peak, so most are ruled out unseen. A candidate that passes is
evaluated in full, and `judge` says whether it fits. No figure that is shown comes from a bound.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from math import inf
from typing import Any, NamedTuple

from liverange.analysis.usage import Usage
from liverange.commands.search_budget import MOST_DEVICES, Effort, Limits
from liverange.jobs.footprint import Footprint
from liverange.results.layouts import Costs, Layout, Nearest
from liverange.support.errors import UsageError
from liverange.support.notes import Note

Choice = Mapping[str, Any]

PATIENCE = 24
"""Plans that may fail before the search turns to layouts with more room, or stops its list."""
_DEAREST = 2.0
"""No layout is listed that costs more than so many times the best."""
_LEANER = 0.85
"""A mesh is listed again only with a lower bound below this share of its last."""
_TRIES_A_COUNT = 4


class Branch(NamedTuple):
    """No candidate under it costs less, has a lower peak or takes fewer devices."""

    cost: float
    lower_bound: int
    devices: int
    open: Callable[[], Iterable["Node"]]


class Candidate(NamedTuple):
    cost: float
    lower_bound: int
    devices: int
    choice: Choice
    mesh: Hashable
    costs: Costs | None = None


Node = Branch | Candidate


@dataclass(frozen=True)
class Evaluation:
    options: Choice
    footprint: Footprint
    fullest: Usage
    at_peak: Callable[[], Mapping[str, int]]
    """Bytes by category."""
    host_bytes: int = 0
    refusals: Sequence[Note] = ()
    pool_spare: int | None = None
    """A pool takes all that is left, so what is spare is its unused part."""

    @property
    def need(self) -> int:
        """What orders the layouts that do not fit."""
        return (self.fullest.peak or 0) if self.pool_spare is None else -self.pool_spare


class LayoutProblem:
    effort: Effort
    limits: Limits
    considered = 0
    """The candidates that were looked at one by one."""
    refusal: UsageError | None = None
    """Why a layout could not be, whatever the memory."""
    nearest_tries = PATIENCE

    def roots(self, least: int, most: int) -> Iterable[Node]:
        """All layouts within these numbers of devices."""
        raise NotImplementedError

    def may_fit(self, node: Node) -> bool:
        """Whether its lower bound leaves that open."""
        raise NotImplementedError

    def evaluations(self, candidate: Candidate) -> Iterator[Evaluation]:
        """The ways to run it that may fit, the best first."""
        raise NotImplementedError

    def leanest(self, candidate: Candidate, most: int | None) -> Evaluation | None:
        """The way to run it that needs least. It may be left out if its peak is above `most`."""
        raise NotImplementedError

    def other_numerics(self) -> Iterator[tuple[Choice, "LayoutProblem"]]:
        """Changes that save memory and give other results, the mildest first."""
        raise NotImplementedError

    def is_unlikely(self, candidate: Candidate) -> bool:
        """Whether it passes its lower bound so barely that it can wait for the others."""
        return False


def cheapest(
    problem: LayoutProblem, devices: int, least: int = 1, dearest: float = inf
) -> Iterator[Layout]:
    """Layouts that fit, from the least cost up. If none is given, no candidate fits."""
    listed: dict[Hashable, int] = {}
    misses = 0

    def cost(node: Node) -> float | None:
        return node.cost if node.cost <= dearest and problem.may_fit(node) else None

    for candidate in _likely_first(problem, _best_first(problem, least, devices, cost)):
        is_leaner = candidate.lower_bound < _LEANER * listed.get(candidate.mesh, inf)
        if candidate.cost > dearest or not is_leaner:
            continue
        if layout := _fitting(problem, candidate):
            listed[candidate.mesh] = candidate.lower_bound
            dearest = min(dearest, _DEAREST * candidate.cost)
            yield layout
        elif listed and (misses := misses + 1) > PATIENCE:
            return


def nearest(problem: LayoutProblem, devices: int) -> Nearest | None:
    """The layout that needs least, among those with the lowest bounds."""
    found: list[tuple[Candidate, Evaluation]] = []
    least_peak: int | None = None

    def bound(node: Node) -> tuple[int, float] | None:
        is_out = least_peak is not None and node.lower_bound >= least_peak
        return None if is_out else (node.lower_bound, node.cost)

    for candidate in islice(_best_first(problem, 1, devices, bound), problem.nearest_tries):
        if evaluation := problem.leanest(candidate, least_peak):
            found.append((candidate, evaluation))
            least_peak = min(each.fullest.peak or 0 for _, each in found)
    if not found:
        return None
    candidate, best = min(found, key=lambda pair: (pair[1].need, pair[0].cost))
    where = best.fullest.trace.name_at(best.fullest.peak_step or 0)
    return Nearest(_layout(problem, candidate, best), best.at_peak(), where)


def on_more_devices(problem: LayoutProblem, devices: int) -> Layout | None:
    """At each number of devices, from the fewest up, those with the lowest bounds are tried."""
    tries = Counter[int]()

    def count_and_bound(node: Node) -> tuple[int, int, float] | None:
        is_spent = isinstance(node, Candidate) and tries[node.devices] >= _TRIES_A_COUNT
        is_out = is_spent or not problem.may_fit(node)
        return None if is_out else (node.devices, node.lower_bound, node.cost)

    while devices < MOST_DEVICES:
        for candidate in _best_first(problem, devices + 1, 2 * devices, count_and_bound):
            tries[candidate.devices] += 1
            if layout := _fitting(problem, candidate):
                return layout
        devices *= 2
    return None


def with_other_numerics(
    problem: LayoutProblem, devices: int, dearest: float = inf
) -> Iterator[Layout]:
    """For each change, the best layout that fits with it. These are offered, and never chosen."""
    for change, other in problem.other_numerics():
        for layout in islice(cheapest(other, devices, 1, dearest), 1):
            yield replace(layout, options={**change, **layout.options}, numerics=change)


def first_that_fits(problem: LayoutProblem, devices: int, *more: Iterable[Layout]) -> Layout | None:
    """The short search that ends a plan which does not fit."""
    with problem.effort.lasting():
        ways = chain(cheapest(problem, devices), with_other_numerics(problem, devices), *more)
        return next(ways, None)
    return None


def _best_first(
    problem: LayoutProblem, least: int, most: int, key: Callable[[Node], Any]
) -> Iterator[Candidate]:
    """The candidates in the order of a key, which is None for what is ruled out."""
    heap: list[tuple[Any, int, Node]] = []
    numbers = count()

    def add(nodes: Iterable[Node]) -> None:
        for node in nodes:
            if (rank := key(node)) is not None:
                heapq.heappush(heap, (rank, next(numbers), node))

    add(problem.roots(least, most))
    while heap:
        problem.effort.check()
        *_, node = heapq.heappop(heap)
        if key(node) is None:  # A search can rule out more as it goes.
            continue
        if isinstance(node, Candidate):
            yield node
        else:
            add(node.open())


def _likely_first(problem: LayoutProblem, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    deferred = []
    for candidate in candidates:
        if problem.is_unlikely(candidate):
            deferred.append(candidate)
        else:
            yield candidate
    yield from deferred


def _fitting(problem: LayoutProblem, candidate: Candidate) -> Layout | None:
    for evaluation in problem.evaluations(candidate):
        for limit in problem.limits.with_each_allocator(evaluation.footprint.limit):
            footprint = evaluation.footprint.under(limit)
            if footprint.judged(evaluation.refusals).fits is not False:
                return _layout(problem, candidate, replace(evaluation, footprint=footprint))
    return None


def _layout(problem: LayoutProblem, candidate: Candidate, found: Evaluation) -> Layout:
    footprint, has_pool = found.footprint, found.pool_spare is not None
    allocator = {} if has_pool else problem.limits.options_for(footprint.limit)
    verdict = footprint.judged(found.refusals)
    return Layout(
        options={**found.options, **allocator},
        devices=candidate.devices,
        peak_bytes=footprint.peak or 0,
        required_bytes=footprint.required or 0,
        spare_bytes=(found.pool_spare if has_pool else verdict.spare) or 0,
        fits=verdict.fits,
        doubts=verdict.causes if verdict.fits is None else (),
        host_bytes=found.host_bytes,
        costs=candidate.costs,
    )
