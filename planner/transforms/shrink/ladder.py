"""The candidates worth evaluating: for ever lower estimated peaks, the cheapest regions."""

import math
from collections.abc import Iterator, Sequence

from liverange.ir.graph import Node
from liverange.ir.regions import Region, Solution, count_pieces
from liverange.support.progress import report_progress, reported_as
from liverange.transforms.shrink.partition import Partitioner, Path, Peak
from liverange.transforms.shrink.problem import Candidate
from liverange.transforms.shrink.timeline import Timeline

_RUNG = 0.88
"""Each target is this share of the peak that the last one reached."""
_LOOP_RUNG = 0.8
_MOST_RUNGS = 40
_FINEST = 0.98
_DISTINCT = 0.96
_SMALL_LOOP = 0.125
"""A loop that holds this share of what is outside it is not made smaller still."""


class Ladder:
    """`candidates` lacks those that another beats in both memory and cost.

    Where pieces are unrolled it has them all, since what each copy takes is only a mean.
    """

    def __init__(self, timeline: Timeline) -> None:
        with reported_as("Finding regions"):
            self._partitioner = Partitioner(timeline)
        self._timeline, self._flops = timeline, max(sum(timeline.flops), 1)
        self._too_dear: list[Path] = []
        self.candidates: list[Candidate] = []
        self._path_of: dict[int, Path] = {}
        """By the id of a candidate's solution."""
        lowest, is_unrolled = math.inf, bool(timeline.problem.costs.unrolled_bytes)
        for path in sorted(self._paths(), key=lambda path: (path.cost, sum(path.peak))):
            is_lower = _estimate(timeline, path) < _DISTINCT * lowest
            if (is_lower or is_unrolled) and (candidate := self._candidate(path)):
                self.candidates.append(candidate)
                lowest = min(lowest, candidate.estimate)
        lower = (p for p in self._too_dear if _estimate(timeline, p) < _RUNG * lowest)
        self.work_for_less = min((path.work / self._flops for path in lower), default=None)

    def neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        """With one region in fewer pieces, or in more. The rungs skip most such counts."""
        path = self._path_of.get(id(candidate.solution), Path())
        for index, (choice, region) in enumerate(zip(path.choices, candidate.solution.regions)):
            steps = dict.fromkeys((max(region.pieces // 4, 1), 1))
            for pieces in (region.pieces + sign * step for sign in (-1, 1) for step in steps):
                other = self._partitioner.resized(choice, pieces) if pieces > 1 else None
                choices = (
                    *path.choices[:index],
                    *filter(None, [other]),
                    *path.choices[index + 1 :],
                )
                near = Path(sum(each.cost for each in choices), path.peak, choices)
                is_allowed = near.work <= self._timeline.problem.extra_work * self._flops
                if is_allowed and (found := self._candidate(near)):
                    yield found

    def _candidate(self, path: Path) -> Candidate | None:
        if candidate := _candidate(self._timeline, self._partitioner, path):
            self._path_of[id(candidate.solution)] = path
        return candidate

    def _paths(self) -> Iterator[Path]:
        """Down in steps, and by halving once a target is out of reach."""
        highest = reached = float(max(self._timeline.peaks))
        out_of_reach = 0.0
        for rung in range(_MOST_RUNGS):
            report_progress(f"Choosing regions: round {rung + 1}")
            target = max(reached * _RUNG, (reached + out_of_reach) / 2)
            if target >= reached * _FINEST:
                return
            path = self._cheapest(Peak(target, highest if self._timeline.problem.separates else 0))
            if path is None:
                out_of_reach = target
                continue
            reached = path.peak.shared
            yield path
            yield from self._with_smaller_loops(path, target)
            if reached < target * _RUNG:  # The rungs that it has jumped over are never visited.
                yield from self._with_smaller_loops(path, reached)

    def _with_smaller_loops(self, path: Path, shared: float) -> Iterator[Path]:
        while path.peak.loops > shared * _SMALL_LOOP:
            if not (smaller := self._cheapest(Peak(shared, path.peak.loops * _LOOP_RUNG))):
                return
            yield (path := smaller)

    def _cheapest(self, target: Peak) -> Path | None:
        path = self._partitioner.cheapest(target)
        if path and path.work > self._timeline.problem.extra_work * self._flops:
            self._too_dear.append(path)
            return None
        return path


def _estimate(timeline: Timeline, path: Path) -> float:
    sizes = [(choice.span.footprint, choice.chunk) for choice in path.choices]
    copies = sum(size.nodes * (count_pieces(size.length, n, size.halo) - 1) for size, n in sizes)
    return sum(path.peak) + copies * timeline.problem.costs.unrolled_bytes


def _candidate(timeline: Timeline, partitioner: Partitioner, path: Path) -> Candidate | None:
    regions = tuple(filter(None, map(partitioner.region, path.choices)))
    if len(regions) < len(path.choices):
        return None
    return Candidate(
        Solution(regions, order=_order(timeline.nodes, regions)),
        estimate=_estimate(timeline, path),
        extra_work=path.work / max(sum(timeline.flops), 1),
        cost=path.cost / max(sum(timeline.times), 1),
    )


def _order(nodes: Sequence[Node], regions: Sequence[Region]) -> tuple[str, ...]:
    """Each region runs where its last node did. What waits for it follows it."""
    order = list(nodes)
    for region in regions:
        members, made = set(region.nodes), set(region.results)
        end = 1 + max(index for index, node in enumerate(order) if node.name in members)
        ranks = {}
        for node in order[:end]:
            waits = any(tensor.name in made for tensor in node.reads)
            ranks[node] = 1 if node.name in members else 2 if waits else 0
            made.update(tensor.name for tensor in node.writes if waits)
        order[:end] = sorted(ranks, key=ranks.__getitem__)
    return tuple(node.name for node in order)
