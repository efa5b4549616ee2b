"""The order in which ONNX Runtime runs a graph by default."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)


def needs_first(ends: Sequence[Item], needs: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """Each end after all that it needs, depth first. The last of any list is taken first."""
    stack = [(end, False) for end in ends]
    order: list[Item] = []
    visited: set[Item] = set()
    while stack:
        item, is_leaving = stack.pop()
        if is_leaving:
            order.append(item)
        elif item not in visited:
            visited.add(item)
            stack.append((item, True))
            stack += [(earlier, False) for earlier in needs(item)]
    return order


def onnxruntime_order(before: Sequence[Sequence[int]], numbers: Sequence[int]) -> list[int]:
    """Depth first from the nodes that nothing waits for, taking higher numbers first.

    `before[i]` has the nodes that must directly precede node `i`. The runtime numbers a model's
    nodes as they stand in the file, and then those that it makes. Its own version of this is
    GraphViewer's call of ReverseDFSFrom.
    """
    awaited = {earlier for indices in before for earlier in indices}
    ends = (index for index in range(len(before)) if index not in awaited)
    number = numbers.__getitem__
    return needs_first(sorted(ends, key=number), lambda index: sorted(before[index], key=number))
