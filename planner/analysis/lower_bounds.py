"""What a plan's lifetimes prove of any other order, and of a dimension that is 0."""

import re
from collections.abc import Sequence

from liverange.analysis.aliasing import Storage
from liverange.analysis.binding import Binding, may_be_empty
from liverange.analysis.liveness import Lifetimes
from liverange.ir.graph import Graph, Node
from liverange.ir.symbolic.dims import Dim, Expr, Substitution, minimum
from liverange.ir.tensors import Space
from liverange.support.errors import LiverangeError

_LARGEST_RELOADED = 20_000


def node_lower_bounds(lifetimes: Lifetimes) -> list[Sequence[Dim]]:
    """For each distinct node, the sizes that it has alive in any order, whatever is recomputed.

    `c = MatMul(a, b)` needs all three, beside what is resident. `c = Add(a, b)` may need only two.
    """
    storage = lifetimes.storage

    def needed(node: Node) -> Sequence[Dim]:
        made = () if any(storage.reusable(node)) else node.writes
        owners = {storage.owner(t): lifetimes.buffer_of.get(t) for t in (*node.reads, *made)}
        moving = (owner for owner, buffer in owners.items() if buffer and not buffer.resident)
        return tuple(storage.size(owner) for owner in moving if owner.space is Space.DEVICE)

    return list(dict.fromkeys(map(needed, lifetimes.steps)))


def may_be_zero(graph: Graph, lifetimes: Lifetimes) -> list[str]:
    """The dimensions, such as a cache's length, at whose 0 these lifetimes hold too."""
    if len(graph.nodes) > _LARGEST_RELOADED:
        return []
    axes = {size for kind in graph.types for size in kind.known_shape or ()}
    sums = (
        [m[0].name for m, _ in size.terms if len(m) == 1] for size in axes if isinstance(size, Expr)
    )
    added = {name for names in sums if len(names) > 1 for name in names}  # As in `past + seq`.
    likely = (n for n in graph.dimensions if n in added or re.search("past|prev", n.lower()))
    return [name for name in likely if _holds_at_zero(graph, lifetimes, name)]


def _holds_at_zero(graph: Graph, lifetimes: Lifetimes, name: str) -> bool:
    """Whether sizes that were inferred for 1 and more are also right with this dimension at 0."""
    if graph.origin is None or not (widened := may_be_empty(graph, {name: 0})):
        return False
    try:
        emptied = graph.origin.reload(widened, {})
    except LiverangeError:
        return False
    storage, at_zero = Storage(emptied, lifetimes.storage.target), Substitution({name: 0})
    nodes = {node.name: node for node in storage.nodes}
    if nodes.keys() != {node.name for node in lifetimes.steps}:
        return False
    other = Lifetimes(storage, [nodes[node.name] for node in lifetimes.steps])

    def facts(whole: Graph, found: Lifetimes) -> tuple[object, ...]:
        rules = {frozenset(map(at_zero, rule.zeros)) for rule in Binding(whole, {}).rules}
        spans = [(b.first, b.last, at_zero(b.size)) for b in found.trace.buffers]
        assumed = {at_zero(minimum(size, 0)) for size in whole.assumptions} - {0}
        return spans, {zeros for zeros in rules if 0 not in zeros}, assumed

    try:
        return facts(graph, lifetimes) == facts(emptied, other)
    except ZeroDivisionError:
        return False
