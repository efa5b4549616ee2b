"""Finds large tensors that wait a long time, and that are cheap to make again."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from liverange.ir.graph import Node
from liverange.ir.regions import Recomputation, Region
from liverange.ir.tensors import Tensor
from liverange.transforms.shrink.timeline import Timeline

_MOST_NODES = 8
_LEAST_SHARE = 0.05
"""Of the peak while it waits, what a tensor must take to be worth a second copy of its nodes."""


def recomputations(
    timeline: Timeline, regions: Sequence[Region], most_flops: float
) -> list[tuple[Recomputation, int]]:
    """Each with its FLOPs, those that save most first. None touches the inside of a region."""
    inside = {name for region in regions for name in region.nodes}
    steps = {node.name: step for step, node in enumerate(timeline.nodes)}
    starts = {name: steps[region.nodes[0]] for region in regions for name in region.nodes}
    hidden = {name for r in regions for name in r.results if name not in r.outputs}
    found = []
    for tensor, made in timeline.step_of.items():
        uses = timeline.uses[tensor]
        if not uses or uses[-1] == len(timeline.nodes) or len(uses) < 2:
            continue
        moments = [starts.get(timeline.nodes[use].name, use) for use in uses]
        early, late = max(pairwise(moments), key=lambda gap: gap[1] - gap[0])
        peak = max(timeline.peaks[early + 1 : late], default=0)
        after = next(_made_before(timeline, early, late, hidden), None)
        nodes, kept = _cheap_chain(timeline, made, late, inside)
        saved = timeline.size(tensor) - kept
        if nodes and after and peak and saved > _LEAST_SHARE * min(peak, timeline.live[late] * 4):
            consumers = tuple(timeline.nodes[u].name for u, at in zip(uses, moments) if at >= late)
            names = tuple(node.name for node in nodes)
            flops = sum(timeline.flops[steps[name]] for name in names)
            found.append((saved, Recomputation(names, tensor.name, consumers, after.name), flops))
    chosen, total = [], 0
    for _, recomputation, flops in sorted(found, key=lambda each: -each[0]):
        if total + flops <= most_flops:
            chosen.append((recomputation, flops))
            total += flops
    return chosen


def _made_before(timeline: Timeline, early: int, late: int, hidden: set[str]) -> Iterator[Tensor]:
    for step in range(late - 1, early, -1):
        for tensor in timeline.nodes[step].writes:
            is_real = tensor.name not in hidden and tensor.name not in timeline.problem.fused
            if is_real and tensor.type.known_shape:
                yield tensor


def _cheap_chain(
    timeline: Timeline, made: int, late: int, inside: set[str]
) -> tuple[list[Node], int]:
    """The nodes to run again that leave least to keep until `late`, and those bytes."""
    steps, best = {made}, (list[Node](), timeline.size(timeline.nodes[made].writes[0]))
    while len(steps) <= _MOST_NODES:
        nodes = [timeline.nodes[step] for step in sorted(steps)]
        if any(n.op.random or n.bodies or n.name in inside or len(n.writes) > 1 for n in nodes):
            break
        sources = dict.fromkeys(t for node in nodes for t in node.reads if t in timeline.step_of)
        kept = [
            t for t in sources if timeline.step_of[t] not in steps and timeline.last_use(t) < late
        ]
        size = sum(map(timeline.size, kept))
        if size < best[1] and not any(t.name in timeline.problem.fused for t in kept):
            best = nodes, size
        if not kept or 2 * best[1] <= timeline.size(nodes[-1].writes[0]):
            break
        steps.add(timeline.step_of[max(kept, key=timeline.size)])
    return best
