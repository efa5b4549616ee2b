"""Every run of steps that could be a region, with what it would hold and do."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from liverange.ir.tensors import Tensor
from liverange.support.progress import checkpoint
from liverange.transforms.shrink.growth import Footprint, Growth
from liverange.transforms.shrink.timeline import Timeline

_REACH = 64
"""Most regions are followed back over so many boundaries, which keeps the search linear."""


class Span(NamedTuple):
    start: int
    end: int
    axis: int
    """Of the last step's result."""
    footprint: Footprint
    is_longest: bool = False
    """Whether it was followed as far back as it goes."""


def find_spans(timeline: Timeline) -> dict[int, list[Span]]:
    """By their ends. Equal layers are looked at once."""
    boundaries, kinds = timeline.boundaries, _kinds_of_steps(timeline)
    seen: dict[Hashable, list[Span]] = {}
    covered: dict[tuple[Tensor, int], int] = {}
    """For what a long region has already cut, the bytes that are live at that region's end."""
    spans: dict[int, list[Span]] = {}
    for end in reversed(boundaries[1:]):
        checkpoint()
        result, spans[end] = timeline.nodes[end - 1].writes[0], []
        first = boundaries[max(bisect_left(boundaries, end) - _REACH, 0)]
        for axis, size in enumerate(result.type.known_shape or ()):
            if timeline.number(size) < 2:
                continue
            growth, live = Growth(timeline, end, axis), timeline.live[end]
            if covered.get((result, axis), 2 * live + 1) > 2 * live:
                spans[end] += _longest_marked(list(_grown(timeline, growth, axis, 0)))
                covered.update({(t, cut.axis): live for t, cut in growth.results.items()})
                continue
            key = (axis, *kinds[first:end])
            if key not in seen:
                seen[key] = list(_grown(timeline, growth, axis, first))
            spans[end] += (s._replace(start=s.start + end - s.end, end=end) for s in seen[key])
    return spans


def grown(timeline: Timeline, span: Span) -> Growth:
    growth = Growth(timeline, span.end, span.axis)
    while growth.start > span.start:
        growth.step()
    return growth


def _grown(timeline: Timeline, growth: Growth, axis: int, first: int) -> Iterator[Span]:
    boundaries, count = timeline.boundaries, 0
    while growth.start > first and growth.can_grow:
        growth.step()
        is_boundary = boundaries[bisect_left(boundaries, growth.start)] == growth.start
        if is_boundary and len(growth.members) > count and growth.is_region:
            count = len(growth.members)
            yield Span(growth.start, growth.end, axis, growth.footprint())


def _longest_marked(spans: list[Span]) -> list[Span]:
    return [*spans[:-1], *(span._replace(is_longest=True) for span in spans[-1:])]


def _kinds_of_steps(timeline: Timeline) -> list[int]:
    """Numbers that are equal for steps that look alike from within a short run of steps."""
    kinds: dict[Hashable, int] = {}
    boundaries = set(timeline.boundaries)

    def near(distance: int) -> int:
        return min(distance, 2 * _REACH)

    def kind(step: int) -> Hashable:
        node = timeline.nodes[step]
        sources = (near(step - timeline.step_of[t]) for t in node.reads if t in timeline.step_of)
        ends = (near(timeline.last_use(tensor) - step) for tensor in node.writes)
        shapes = (tensor.type.known_shape for tensor in (*node.reads, *node.writes))
        return node.op, step in boundaries, timeline.live[step], (*sources,), (*ends,), (*shapes,)

    return [kinds.setdefault(kind(step), len(kinds)) for step in range(len(timeline.nodes))]
