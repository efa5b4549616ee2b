"""Chooses how to rewrite a graph so that it requires less memory.

Estimates give a ladder of candidates, each the cheapest below some peak. The caller's `evaluate`
then says what a few of them require, and only those figures decide.
"""

from dataclasses import replace
from itertools import chain, pairwise
from time import monotonic

from liverange.ir.regions import Region, Solution
from liverange.solvers.schedule.deadline import OutOfTime
from liverange.support.progress import reported_as
from liverange.transforms.shrink.ladder import Ladder
from liverange.transforms.shrink.problem import Candidate, Evaluate, Outcome, Problem
from liverange.transforms.shrink.recompute import recomputations
from liverange.transforms.shrink.timeline import Timeline

_LEAST_GAIN = 0.01
"""A smaller share of the memory is not worth a changed model, unless it makes the model fit."""
_WEIGHT_OF_TIME = 0.5
"""Without a limit, 2% more time is taken for each 1% less memory."""
_DOUBT = 0.15
"""A candidate is tried if it would win with this share of its estimate to spare."""
_FIRST_SLOPE = 2.0
"""Until two are evaluated: the bytes that are taken to be required for each that is live."""


def search(problem: Problem, evaluate: Evaluate, before: int) -> Outcome:
    """The best rewrite. `before` is what the graph requires as it is. Ctrl-C ends it early."""
    timeline = Timeline(problem)
    plain = Candidate(Solution(), max(timeline.peaks, default=0))
    trials = _Trials(problem, evaluate, plain, before)
    if not timeline.nodes or trials.fits(before):
        return trials.outcome()
    try:
        ladder = Ladder(timeline)
        trials.choose_among(ladder.candidates)
        if problem.costs.unrolled_bytes:
            trials.climb(ladder)
        if problem.recomputes:
            trials.try_recomputing(timeline)
    except (KeyboardInterrupt, OutOfTime):
        return replace(trials.outcome(), was_interrupted=True)
    return replace(trials.outcome(), work_for_less=ladder.work_for_less)


class _Trials:
    """The candidates that have been evaluated, and which to try next."""

    def __init__(self, problem: Problem, evaluate: Evaluate, plain: Candidate, before: int) -> None:
        self._problem, self._evaluate = problem, evaluate
        self._known = [(plain, before)]
        self._failed: list[tuple[Region, ...]] = []
        self._count, self._deadline = 0, monotonic() + problem.seconds

    def fits(self, required: float) -> bool:
        return self._problem.limit is not None and required <= self._problem.limit

    def outcome(self) -> Outcome:
        before = self._known[0][1]
        worthwhile = (
            (candidate, required)
            for candidate, required in self._known[1:]
            if required <= before * (1 - _LEAST_GAIN) or self.fits(required)
        )
        best = min((self._known[0], *worthwhile), key=lambda known: self._rank(*known))
        return Outcome(*best, evaluations=self._count)

    def choose_among(self, candidates: list[Candidate]) -> None:
        """Each time the one that is predicted best, for as long as any might win."""
        waiting = list(candidates)
        while waiting and self._count < self._problem.evaluations:
            best = self.outcome()
            bar = self._rank(best.best, best.required)
            hopeful = [c for c in waiting if self._rank(c, self._predict(c, _DOUBT)) < bar]
            if not hopeful and (self._problem.limit is None or self.fits(best.required)):
                return
            ranked = sorted(hopeful, key=lambda c: self._rank(c, self._predict(c, 0)))
            candidate = ranked[0] if ranked else waiting[-1]
            waiting = [other for other in waiting if other is not candidate]
            self._try(candidate)
            if not hopeful:
                return

    def climb(self, ladder: Ladder) -> None:
        """Where each piece takes memory of its own: every rung, then counts near the best one's."""
        while self._count < self._problem.evaluations:
            tried = [known.solution.regions for known, _ in self._known] + self._failed
            near = chain(ladder.candidates, ladder.neighbours(self.outcome().best))
            if not (untried := next((c for c in near if c.solution.regions not in tried), None)):
                return
            self._try(untried)

    def try_recomputing(self, timeline: Timeline) -> None:
        """All that look useful at once, and then the one that saves most."""
        outcome, flops = self.outcome(), max(sum(timeline.flops), 1)
        best = outcome.best
        if self.fits(outcome.required):
            return
        room = (self._problem.extra_work - best.extra_work) * flops
        found = recomputations(timeline, best.solution.regions, room)
        for count in dict.fromkeys((len(found), 1) if found else ()):
            added = sum(work for _, work in found[:count]) / flops
            solution = replace(best.solution, recomputations=tuple(r for r, _ in found[:count]))
            self._try(
                Candidate(solution, best.estimate, best.extra_work + added, best.cost + added)
            )

    def _try(self, candidate: Candidate) -> None:
        if self._count and monotonic() >= self._deadline:
            raise OutOfTime
        self._count += 1
        with reported_as(f"Planning candidate {self._count}"):
            required = self._evaluate(candidate.solution)
        if required is not None:
            self._known.append((candidate, required))
        else:
            self._failed.append(candidate.solution.regions)

    def _rank(self, candidate: Candidate, required: float) -> tuple[int, float, float]:
        """Lower is better."""
        if self._problem.limit is None:
            return 0, required * (1 + candidate.cost) ** _WEIGHT_OF_TIME, candidate.cost
        return (0, candidate.cost, required) if self.fits(required) else (1, required, 0)

    def _predict(self, candidate: Candidate, doubt: float) -> float:
        """By a straight line between the nearest evaluations, or on from the nearest one."""
        points = sorted({known.estimate: required for known, required in self._known}.items())
        estimate, spare = candidate.estimate, _FIRST_SLOPE * doubt * candidate.estimate
        for (low, at_low), (high, at_high) in pairwise(points):
            if low <= estimate <= high:
                return at_low + (at_high - at_low) * (estimate - low) / (high - low) - spare
        nearest, required = min(points, key=lambda point: abs(point[0] - estimate))
        return max(required + _FIRST_SLOPE * (estimate - nearest), estimate) - spare
