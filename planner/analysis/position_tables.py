"""Tables that are looked up by position, such as GPT-2's. Shapes allow more than they hold."""

from collections.abc import Iterator
from typing import NamedTuple

from liverange.analysis.binding import Binding
from liverange.ir.graph import Graph, Node
from liverange.ir.symbolic.dims import Dim, Expr
from liverange.ir.tensors import Tensor

_SAME_VALUES = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Unsqueeze")


class Overrun(NamedTuple):
    node: Node
    rows: int
    needed: int


def overruns(binding: Binding) -> Iterator[Overrun]:
    """Each Gather whose indices count up past the end of its table."""
    for node, rows, end in lookups(binding.graph):
        if (needed := binding.exact(end)) is not None and needed > rows:
            yield Overrun(node, rows, needed)


def lookups(graph: Graph) -> Iterator[tuple[Node, int, Dim]]:
    """Each Gather by position, with the rows that its table has and those that it needs."""
    for node in graph.nodes:
        if node.op.name != "Gather":
            continue
        table, indices = node.reads
        if not table.type.known_shape or indices.type.known_shape == ():
            continue
        rows, end = table.shape[node.op.attrs.get("axis", 0)], _end_of_count(graph, indices)
        if isinstance(rows, int) and end is not None:
            yield node, rows, end


def _end_of_count(graph: Graph, indices: Tensor) -> Dim | None:
    """One more than the largest index, if they are a Range in steps of 1, perhaps shifted."""
    shift: Dim = 0
    while node := graph.producers.get(indices):
        numbers = [_number(tensor) for tensor in node.reads]
        if node.op.name == "Range" and numbers[1] is not None and numbers[2] == 1:
            return numbers[1] + shift
        if node.op.name == "Add" and numbers.count(None) == 1:
            shift = shift + sum(number for number in numbers if number is not None)
            indices = node.reads[numbers.index(None)]
        elif node.op.name in _SAME_VALUES:
            indices = node.reads[0]
        else:
            break
    return None


def _number(tensor: Tensor) -> Dim | None:
    value = tensor.type.value or ()
    return value[0] if len(value) == 1 and isinstance(value[0], int | Expr) else None
