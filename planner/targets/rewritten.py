"""The graph that a runtime makes of a model's, and how its nodes came about."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from liverange.ir.graph import Graph, Node


@dataclass(frozen=True, eq=False, repr=False)
class Rewritten(Graph):
    source: Graph | None = None
    stands_for: Mapping[Node, Sequence[str]] = field(default_factory=dict)
    """The names of the model's nodes whose work each does. One that was added has none."""
    numbers: Mapping[Node, int] = field(default_factory=dict)
    """The order in which the runtime came by them."""
    folded: Sequence[Node] | None = None
    """The nodes that became weights, or None if folding is still to do."""
