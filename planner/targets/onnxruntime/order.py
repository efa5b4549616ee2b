"""The order in which ONNX Runtime runs a graph by default."""

from collections.abc import Sequence

from liverange.ir.graph import Node
from liverange.targets.onnxruntime.casts import AddedCast


def onnxruntime_order(nodes: Sequence[Node], before: Sequence[Sequence[int]]) -> list[int]:
    """Depth first from the nodes that nothing waits for, taking later nodes first.

    `before[i]` has the nodes that must directly precede node `i`. The runtime's own version is
    GraphViewer's call of ReverseDFSFrom.
    """

    def number(index: int) -> tuple[bool, int]:
        """Nodes that the runtime adds come after the model's."""
        return isinstance(nodes[index].op, AddedCast), index

    awaited = {earlier for indices in before for earlier in indices}
    ends = (index for index in range(len(nodes)) if index not in awaited)
    stack = [(index, False) for index in sorted(ends, key=number)]
    order: list[int] = []
    visited: set[int] = set()
    while stack:
        index, is_leaving = stack.pop()
        if is_leaving:
            order.append(index)
        elif index not in visited:
            visited.add(index)
            stack.append((index, True))
            stack += [(earlier, False) for earlier in sorted(before[index], key=number)]
    return order
