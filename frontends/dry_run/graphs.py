"""A recording as an ordinary graph.

A node is a run of allocations from one line, and each of its outputs is a block of bytes. It
`holds` what is freed before the next node. So the lifetime analysis finds the recorded lifetimes,
and a runtime's replay makes the recorded requests.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache

from liverange.frontends.dry_run.coverage import coverage
from liverange.frontends.dry_run.folding import folded_steps
from liverange.frontends.dry_run.recording import Effect, Event, Recording, Site
from liverange.ir import dtypes
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import Op
from liverange.ir.ops.kernels.recorded import Allocate, EmptyCache
from liverange.ir.tensors import Role, Tensor, TensorType
from liverange.support.notes import Note


@dataclass(frozen=True, eq=False)
class RecordedGraph:
    graph: Graph
    sites: dict[Tensor, Site]
    steps: list[int]
    """For each node, how many optimizer steps had ended before it."""


@dataclass
class _Group:
    """A node in the making. Without a site, it empties the cache."""

    site: Site | None
    stream: int
    step: int
    outputs: list[Tensor] = field(default_factory=list)
    holds: list[Tensor] = field(default_factory=list)


def as_graph(recording: Recording, name: str) -> RecordedGraph:
    groups = _groups(recording)
    found = [*recording.findings, *coverage(recording)]
    notes = [(f.effect, Note(f.code, f.text, f.option)) for f in found]
    graph = Graph(
        name,
        inputs=(),
        resident=(),
        nodes=tuple(_node(group, index) for index, group in enumerate(groups)),
        outputs=(),
        target="pytorch",
        warnings=tuple(note for effect, note in notes if effect is not Effect.MAY_BE_LOW),
        omissions=tuple(note for effect, note in notes if effect is Effect.MAY_BE_LOW),
        is_worst_case=any(effect is Effect.MAY_BE_HIGH for effect, _ in notes),
    )
    sites = {tensor: group.site for group in groups if group.site for tensor in group.outputs}
    return RecordedGraph(graph, sites, [group.step for group in groups])


def _groups(recording: Recording) -> list[_Group]:
    groups, alive, counts = list[_Group](), dict[int, Tensor](), Counter[str]()
    freed = {~e for step in recording.steps for e in step.events if e is not None and e < 0}
    for step, events in folded_steps(recording):
        gradients = _left_by_backward(events, recording) & freed  # cuBLAS's workspace never is.
        kinds = dict.fromkeys(gradients, "gradient") | recording.kinds
        for event in events:
            if event is None:
                groups.append(_Group(None, 0, step))
            elif event < 0:
                groups[-1].holds.append(alive.pop(~event))
            else:
                size, stream, site = recording.allocations[event]
                last = groups[-1] if groups else None
                if not last or last.holds or (last.site, last.stream) != (site, stream):
                    groups.append(_Group(site, stream, step))
                scope = f"{site.line} > {site.within}" if site.within else site.line
                counts[scope] += 1
                role = Role(kinds.get(event, _role_in(site.phase)))
                alive[event] = Tensor(f"{scope} #{counts[scope]}", _bytes(size), role, scope)
                groups[-1].outputs.append(alive[event])
    groups[-1].holds += alive.values()
    return groups


def _left_by_backward(events: list[Event], recording: Recording) -> set[int]:
    """What outlives a backward pass is gradients, though an optimizer may never see it as such."""
    left, made = set[int](), set[int]()
    for event in events:
        if event is None:
            continue
        if event < 0:
            made.discard(~event)
        elif recording.allocations[event].site.phase == "backward":
            made.add(event)
        elif made:
            left |= made
            made.clear()
    return left


def _role_in(phase: str) -> Role:
    return Role.WEIGHT if phase == "loading" else Role.INTERMEDIATE


@cache
def _bytes(size: int) -> TensorType:
    return TensorType(dtypes.UINT8, (size,))


@cache
def _allocate(types: tuple[TensorType, ...], stream: int) -> Op:
    return Allocate(types=types, stream=stream)


def _node(group: _Group, index: int) -> Node:
    own = set(group.outputs)
    holds = tuple(tensor for tensor in group.holds if tensor not in own)
    if group.site is None:
        return Node(f"empty_cache #{index}", EmptyCache(types=()), (), (), holds=holds)
    op, first = _allocate(tuple(t.type for t in group.outputs), group.stream), group.outputs[0]
    return Node(
        first.name, op, (), tuple(group.outputs), first.scope, group.site.phase, holds=holds
    )
