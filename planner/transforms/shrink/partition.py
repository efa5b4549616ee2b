"""The cheapest set of regions that keeps the estimated peak below a target.

It is a shortest path over the boundaries. An edge is a step that is below the target as it is, or a
span in the largest pieces that are.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from liverange.ir.regions import Cut, Region, count_pieces
from liverange.transforms.shrink.growth import Footprint
from liverange.transforms.shrink.spans import Span, find_spans, grown
from liverange.transforms.shrink.timeline import Timeline


class Peak(NamedTuple):
    """Bytes, as an estimate or as a target."""

    shared: float = 0
    loops: float = 0
    """What loops hold, where that is apart from the rest. Elsewhere it is 0."""

    def covering(self, other: "Peak") -> "Peak":
        return Peak(max(self.shared, other.shared), max(self.loops, other.loops))


class Choice(NamedTuple):
    """A span in pieces."""

    span: Span
    chunk: int
    inside: float
    """The estimated peak of one piece's tensors."""
    work: float
    """The FLOPs that it adds."""
    cost: float
    """The time that it adds, in FLOPs."""
    inner: tuple["Choice", ...] = ()


class Path(NamedTuple):
    cost: float = 0
    peak: Peak = Peak()
    choices: tuple[Choice, ...] = ()

    @property
    def work(self) -> float:
        return sum(choice.work for choice in self.choices)


class Outer(NamedTuple):
    """The region that a partition lies within. Its peaks are at that region's full length."""

    pieces: int = 1
    cuts: Mapping[str, Cut] | None = None


class Partitioner:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._problem = timeline, timeline.problem
        self._spans = find_spans(timeline)
        self._region = cache(self._grown_region)

    def cheapest(self, target: Peak) -> Path | None:
        return self._between(0, len(self._timeline.nodes), target, Outer())

    def _between(self, start: int, end: int, target: Peak, outer: Outer) -> Path | None:
        boundaries, peaks = self._timeline.boundaries, self._timeline.peaks
        stops = boundaries[bisect_left(boundaries, start) : bisect_left(boundaries, end) + 1]
        best, last_excess = {start: Path()}, -1
        for previous, stop in pairwise(stops):
            peak = Peak(max(peaks[previous:stop]))
            if peak.shared > target.shared:
                last_excess = previous
            elif previous in best:
                best[stop] = best[previous]._replace(peak=best[previous].peak.covering(peak))
            if self._timeline.live[stop] > target.shared:
                continue
            spans = [s for s in self._spans[stop] if s.start <= last_excess and s.start in best]
            for choice in self._choices(spans, target, outer):
                path = best[choice.span.start]
                if stop not in best or path.cost + choice.cost < best[stop].cost:
                    peak = path.peak.covering(_peak(choice, target))
                    best[stop] = Path(path.cost + choice.cost, peak, (*path.choices, choice))
        return best.get(end)

    def _choices(self, spans: list[Span], target: Peak, outer: Outer) -> Iterator[Choice]:
        by_start = defaultdict(list)
        for span in spans:
            size, room = span.footprint, _room(span.footprint, target)
            if room <= 0 or self._is_taken(span, outer):
                continue
            choice = self._in_pieces(span, room / max(size.inside, 1), outer.pieces)
            if choice:
                yield choice
            if self._problem.nests and outer.cuts is None:
                by_start[span.start].append(span)
                if not choice and span.is_longest and not size.halo:
                    yield from self._nested(span, room)
        for alike in by_start.values():
            for first, second in pairwise(alike):
                yield from self._tiled(first, second, _room(first.footprint, target))

    def _is_taken(self, span: Span, outer: Outer) -> bool:
        """Whether the region around it has cut that axis already, or does not have its result."""
        if outer.cuts is None:
            return False
        cut = outer.cuts.get(self._timeline.nodes[span.end - 1].writes[0].name)
        return cut is None or cut.axis == span.axis

    def _in_pieces(self, span: Span, share: float, repeats: int = 1) -> Choice | None:
        """In equal pieces that are each at most this share of the whole."""
        size, costs = span.footprint, self._problem.costs
        chunk = min(int(share * size.length), size.length - 1) - size.halo
        if chunk < 1:
            return None
        pieces = count_pieces(size.length, chunk, size.halo)
        chunk = math.ceil((size.length - size.halo) / pieces)
        share = (chunk + size.halo) / size.length
        again = pieces * share - 1
        if self._problem.trims_halos:
            again = size.halo_flops * (pieces - 1) / max(size.flops, 1)
        overhead = costs.copied_byte * size.copied + repeats * (
            costs.dispatch * size.nodes * pieces + costs.reread_byte * size.reread * (pieces - 1)
        )
        cost = size.time * again + overhead
        return Choice(span, chunk, size.inside * share, size.flops * again, cost)

    def resized(self, choice: Choice, pieces: int) -> Choice | None:
        """The same span in at most so many pieces."""
        size = choice.span.footprint
        chunk = math.ceil((size.length - size.halo) / pieces)
        return self._in_pieces(choice.span, (chunk + size.halo + 0.5) / size.length)

    def _nested(self, span: Span, room: float) -> Iterator[Choice]:
        """One unit at a time is still too much, so the steps within are partitioned again."""
        length, region = span.footprint.length, self._region(span)
        choice = self._in_pieces(span, 1.5 / length)
        if choice is None or region is None:
            return
        within = Outer(length, region.results)
        path = self._between(span.start, span.end, Peak(room * length), within)
        if path and path.choices:
            yield _around(choice, path.choices, path.peak.shared / length, 1)

    def _tiled(self, first: Span, second: Span, room: float) -> Iterator[Choice]:
        """Along two axes, in the proportions that spend least on halos."""
        rows, columns = first.footprint, second.footprint
        if rows.nodes < columns.nodes or not columns.halo:
            return
        area = room / max(columns.inside, 1)
        ratio = rows.halo * columns.length / (columns.halo * rows.length)
        least = (rows.halo + 1.5) / rows.length
        outer = self._in_pieces(first, max(math.sqrt(area * ratio), least))
        if outer is None:
            return
        share = (outer.chunk + rows.halo) / rows.length
        pieces = count_pieces(rows.length, outer.chunk, rows.halo)
        left = room / share - columns.own - columns.outputs
        if inner := self._in_pieces(second, left / max(columns.inside, 1), pieces):
            strip = columns.own + columns.outputs + inner.inside
            yield _around(outer, (inner,), share * strip, pieces * share)

    def region(self, choice: Choice) -> Region | None:
        """None if the spans turn out not to lie within each other."""
        region = self._region(choice.span)
        inner = [self.region(each) for each in choice.inner]
        if region is None or not all(each and _fits_within(each, region) for each in inner):
            return None
        pieces = count_pieces(region.length, choice.chunk, sum(region.halo))
        chunk = max(math.ceil((region.length - sum(region.halo)) / pieces), 1)
        return replace(region, chunk=chunk, inner=tuple(filter(None, inner)))

    def _grown_region(self, span: Span) -> Region | None:
        growth = grown(self._timeline, span)
        return growth.region(1) if growth.is_region else None


def _room(size: Footprint, target: Peak) -> float:
    """For one piece's tensors. The finished pieces stay live until they are joined."""
    if target.loops:
        is_within = max(size.floor, size.held, size.after) <= target.shared
        return target.loops - size.outputs if is_within else 0
    is_within = max(size.floor, size.after + size.outputs) <= target.shared
    return target.shared - size.held - size.outputs if is_within else 0


def _peak(choice: Choice, target: Peak) -> Peak:
    size = choice.span.footprint
    if target.loops:
        return Peak(max(size.floor, size.held, size.after), size.outputs + choice.inside)
    return Peak(max(size.floor, size.outputs + max(size.after, size.held + choice.inside)))


def _around(outer: Choice, inner: tuple[Choice, ...], inside: float, repeated: float) -> Choice:
    return outer._replace(
        inside=inside,
        work=outer.work + repeated * sum(choice.work for choice in inner),
        cost=outer.cost + repeated * sum(choice.cost for choice in inner),
        inner=inner,
    )


def _fits_within(inner: Region, outer: Region) -> bool:
    """Two cuts share an axis only where it has several folded into it, and then only one axis."""
    if not set(inner.nodes).issubset(outer.nodes):
        return False
    pairs = ((cut, outer.results[name]) for name, cut in inner.results.items())
    return all(
        (a.is_folded or b.is_folded) if a.axis == b.axis else not (a.is_folded and b.is_folded)
        for a, b in pairs
    )
