"""Sizes that a model scales in floating point, where a formula can be one element out.

A formula takes a float32 0.3 for 3/10, so `ceil(0.3 * 50)` is 15. A runtime gets 16.
"""

from weakref import WeakKeyDictionary

from liverange.analysis.binding import Binding
from liverange.ir.graph import Graph, Node
from liverange.ir.scalars import Ratio

_SCALING_OPERATORS = ("Resize", "Upsample", "Range")
_known: WeakKeyDictionary[Graph, bool] = WeakKeyDictionary()


def scales_in_floats(graph: Graph) -> bool:
    """Whether a size meets a constant that floating point can only come near."""
    if graph not in _known:
        may = any(_is_inexact(element) for kind in graph.types for element in kind.value or ())
        _known[graph] = may and any(map(_scales, graph.nodes))
    return _known[graph]


def _scales(node: Node) -> bool:
    if node.bodies:
        return any(map(scales_in_floats, node.bodies))
    made = (element for tensor in node.writes for element in tensor.type.value or ())
    if node.op.name not in _SCALING_OPERATORS and not any(isinstance(e, Ratio) for e in made):
        return False
    read = (element for tensor in node.reads for element in tensor.type.value or ())
    return any(map(_is_inexact, read))


def _is_inexact(element: object) -> bool:
    return isinstance(element, float) and not (element * 1024).is_integer()


def sizes_differ(symbolic: Binding, concrete: Binding) -> bool:
    """Whether inferring with numbers gave any tensor another size than its formula does."""

    def sizes(binding: Binding) -> list[int | None]:
        return [binding.assumed(tensor.type.nbytes or 0) for tensor in binding.graph.tensors()]

    return sizes(symbolic) != sizes(concrete)
