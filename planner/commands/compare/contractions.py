"""Contraction orders: a graph planned again with one of its einsums taken apart."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from liverange.analysis.aliasing import Storage
from liverange.analysis.binding import Binding
from liverange.analysis.liveness import Lifetimes
from liverange.analysis.usage import Usage
from liverange.frontends.einsum.pairwise import Product, bracketed
from liverange.ir.graph import Node
from liverange.jobs.footprint import Footprint
from liverange.jobs.memory_limit import MemoryLimit
from liverange.results.plan import Basis, Plan
from liverange.support.progress import report_progress

MOST_EINSUMS = 8
"""Each order costs an analysis of the whole graph, so only the costliest einsums are tried."""


def contraction_orders(plan: Plan) -> list[dict[str, Any]]:
    """For each einsum of three or more operands, its orders with the peak and FLOPs of each."""
    usage = plan.basis.usage
    if usage.peak is None:
        return []
    products = [found for node in usage.lifetimes.steps if (found := Product.of(node))]
    costliest = sorted(products, key=lambda found: -_flops(usage, [found.node]))[:MOST_EINSUMS]
    return [
        {"node": found.node.name, "orders": list(_orders(found, usage, plan.basis.limit))}
        for found in costliest
    ]


def _orders(product: Product, usage: Usage, limit: MemoryLimit) -> Iterator[dict[str, Any]]:
    node = product.node
    report_progress(f"Trying contraction orders for {node.name}")
    yield _row("one kernel", [node], usage, limit)
    numbers = {axis: usage.number(size) or 0 for axis, size in product.sizes.items()}
    for name, path in product.paths(numbers, _freed(usage, node)):
        chain = product.chain(path)
        yield _row(name, chain, _with_chain(usage, node, chain), limit)


def _freed(usage: Usage, node: Node) -> list[int]:
    """For each operand, the bytes that only its being read at this node keeps alive."""
    lifetimes, storage = usage.lifetimes, usage.lifetimes.storage
    step, kept = lifetimes.steps.index(node), {lifetimes.buffer_of[t] for t in storage.kept}
    buffers = [lifetimes.buffer_of[tensor] for tensor in node.reads]
    dying = [b for b in buffers if b.last == step and not b.resident and b not in kept]
    return [usage.number(b.size) or 0 if dying.count(b) == 1 else 0 for b in buffers]


def _with_chain(usage: Usage, node: Node, chain: Sequence[Node]) -> Usage:
    """The same run, in the same order, with the chain where the node was."""

    def expanded(nodes: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(new for old in nodes for new in (chain if old is node else [old]))

    lifetimes = usage.lifetimes
    graph = replace(lifetimes.graph, nodes=expanded(lifetimes.graph.nodes))
    storage = Storage(graph, lifetimes.storage.target)
    running = set(storage.nodes)  # A product of weights alone may be folded.
    steps = [step for step in expanded(lifetimes.steps) if step in running]
    return Usage(Lifetimes(storage, steps), Binding(graph, usage.binding.values))


def _row(name: str, chain: Sequence[Node], usage: Usage, limit: MemoryLimit) -> dict[str, Any]:
    plan = Plan(
        Basis(graph=usage.lifetimes.graph, usage=usage, footprint=Footprint.of(usage, limit)),
        "given",
    )
    between = (usage.number(node.writes[0].type.nbytes or 0) or 0 for node in chain[:-1])
    return {
        "name": name,
        "grouping": bracketed(chain),
        "peak_bytes": plan.peak_bytes,
        "activation_peak_bytes": plan.activation_peak_bytes,
        "largest_intermediate_bytes": max(between, default=0),
        "flops": _flops(usage, chain),
        **({"fits": plan.fits} if limit.budget else {}),
    }


def _flops(usage: Usage, nodes: Sequence[Node]) -> int:
    return usage.total(node.op.flops(node) for node in nodes) or 0
