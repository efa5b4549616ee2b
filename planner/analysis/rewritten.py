"""The graph that a runtime makes of a model's, and how its nodes came about."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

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

    @staticmethod
    def of(graph: Graph, source: Graph) -> "Rewritten":
        """A graph whose nodes have kept the names that they had in `source`."""
        if isinstance(graph, Rewritten):
            return replace(graph, source=source)
        own = {each.name: getattr(graph, each.name) for each in fields(Graph)}
        numbers = {node: index for index, node in enumerate(graph.nodes)}
        return Rewritten(**own, source=source, numbers=numbers)
