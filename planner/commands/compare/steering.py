"""Finds the order of a file's nodes under which a default ONNX Runtime session requires least.

The runtime does not follow a file. It goes depth first from the outputs, and of a node's producers
takes the one that is latest in the file. So a file chooses which branch runs first at each join,
and cannot interleave branches. Fusions number their nodes anew, which may reverse a choice, so each
file that is tried is replayed.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from time import process_time
from typing import TYPE_CHECKING

from liverange.analysis.usage import Usage
from liverange.ir.graph import Graph, Node
from liverange.ir.rewriter import Rewritten, postorder
from liverange.results.comparison import Steered
from liverange.results.plan import Plan
from liverange.support.progress import reported_as

if TYPE_CHECKING:
    from liverange.frontends.onnx.importer import OnnxOrigin

_MOST_JOINS = 12


def steer(
    origin: OnnxOrigin,
    plan: Plan,
    wanted: Usage,
    plan_of: Callable[[Graph], Plan],
    seconds: float,
) -> Steered:
    """`plan` is of the file as it is, and `wanted` has the best order that any runtime could run.

    It tries single joins for `seconds` of CPU time, so a busy machine finds the same file.
    Ctrl-C gives the best so far.
    """
    from liverange.frontends.onnx.save import reordered_origin

    graph, best, deadline = plan.graph, Steered(plan, plan, {}), process_time() + seconds
    if (wanted.peak or 0) >= (plan.peak_bytes or 0):
        return best
    producers = _producers(graph)
    ranks = {node: rank for rank, node in enumerate(running_order(graph, wanted))}
    tried = {graph.nodes}

    def improves(mirrored: Collection[Node | None]) -> bool:
        nonlocal best
        order = _file_order(producers, ranks, mirrored)
        if order in tried:
            return False
        tried.add(order)
        steps = {tensor.name: step for step, node in enumerate(order) for tensor in node.writes}
        with reported_as(f"Replaying order {len(tried) - 1} of the file"):
            other = plan_of(reordered_origin(origin, steps).reload({}, {}))
        if is_better := _cost(other) < _cost(best.after):
            best = Steered(plan, other, steps)
        return is_better

    with suppress(KeyboardInterrupt):
        mirrored: set[Node | None] = {None, *graph.nodes}
        improves(mirrored)
        if improves(()):
            mirrored = set()
        for join in _joins(producers, plan.basis.usage)[:_MOST_JOINS]:
            if process_time() > deadline:
                break
            if improves(mirrored ^ {join}):
                mirrored ^= {join}
    return best


def running_order(graph: Graph, usage: Usage) -> list[Node]:
    """The model's own nodes, in the order in which the runtime does their work."""
    ran, by_name = usage.lifetimes.graph, {node.name: node for node in graph.nodes}
    parts = ran.stands_for if isinstance(ran, Rewritten) else {}
    names = (name for node in usage.lifetimes.steps for name in (*parts.get(node, ()), node.name))
    wanted = [*(by_name[name] for name in names if name in by_name), *graph.nodes]
    producers = _producers(graph)
    return postorder(wanted[::-1], lambda node: producers[node][::-1])


def _cost(plan: Plan) -> tuple[int, int]:
    return plan.required_bytes or 0, plan.peak_bytes or 0


def _producers(graph: Graph) -> dict[Node, list[Node]]:
    made_by = graph.producers
    return {
        node: list(dict.fromkeys(made_by[tensor] for tensor in node.reads if tensor in made_by))
        for node in graph.nodes
    }


def _file_order(
    producers: Mapping[Node, Sequence[Node]],
    ranks: Mapping[Node, int],
    mirrored: Collection[Node | None],
) -> tuple[Node, ...]:
    """At each mirrored join, the branch that is to run first is written last.

    None stands for the join of the graph's outputs.
    """

    def in_turn(join: Node | None, branches: Iterator[Node] | Sequence[Node]) -> list[Node]:
        return sorted(branches, key=ranks.__getitem__, reverse=join not in mirrored)

    read = {producer for each in producers.values() for producer in each}
    ends = in_turn(None, (node for node in producers if node not in read))
    return tuple(postorder(ends, lambda node: in_turn(node, producers[node])))


def _joins(producers: Mapping[Node, Sequence[Node]], usage: Usage) -> list[Node]:
    """The nodes with two large operands of which neither needs the other, the largest first."""
    least = (usage.activation_peak or 0) // 100
    bits = {node: 1 << index for index, node in enumerate(producers)}
    ancestors: dict[Node, int] = {}
    sizes: dict[Node, int] = {}
    for node, before in producers.items():
        above = 0
        for producer in before:
            above |= ancestors[producer]
        free = [usage.bytes_of_tensors(p.writes) or 0 for p in before if not above & bits[p]]
        if sum(size > least for size in free) > 1:
            sizes[node] = sum(free)
        ancestors[node] = above | sum(bits[producer] for producer in before)
    return sorted(sizes, key=lambda node: -sizes[node])
