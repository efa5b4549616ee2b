"""Sizes that a model works out in floating point or in a narrow dtype, where a formula can be out.

A formula takes a float32 0.3 for 3/10, so `ceil(0.3 * 50)` is 15, and a runtime gets 16. It takes
`h * (800 / h)` for 800, and at h = 309 a runtime gets 799. So the nodes concerned are asked
again with numbers, which tells whether the formulas hold at a binding.
"""

import math
from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from weakref import WeakKeyDictionary

from liverange.analysis.binding import Binding
from liverange.ir import scalars
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import Conflict, Context
from liverange.ir.ops.elementwise import Elementwise, stored_as
from liverange.ir.scalars import Ratio, Scalar
from liverange.ir.symbolic.dims import Dim, Expr
from liverange.ir.tensors import Tensor, TensorType, Undetermined


class ShapeCheck(Enum):
    SAME = "numbers give the sizes that the formulas do"
    DIFFERENT = "they may give others, or more"
    REFUSED = "a node cannot run"


class NeedsConcreteShapes:
    """The nodes of a graph whose sizes only numbers can tell for certain."""

    def __init__(self, graph: Graph) -> None:
        self._rounded = {kind for kind in graph.types if kind.value and _may_round(kind)}
        self._wide = [
            k for k in graph.types if k.value and k.dtype.bits == 32 and k.dtype.is_integer
        ]
        self.nodes = list(self._find(graph)) if graph.origin and graph.symbols else []

    def _find(self, graph: Graph) -> Iterator[Node]:
        """Those that round or lose a size's value, and those that read what they give."""
        doubtful: set[Tensor | None] = set()
        is_vague = any(found.unknown for found in graph.symbols.values())
        if not (self._rounded or is_vague):
            yield from (n for n in graph.nodes if (n.op.rounds or n.bodies) and self._starts(n))
            return
        for node in graph.nodes:
            if not doubtful.isdisjoint(node.inputs) or self._starts(node):
                yield node
                if all(tensor.type.value or tensor in doubtful for tensor in node.reads):
                    doubtful.update(t for t in node.writes if t.type.small_shape is not None)

    def _starts(self, node: Node) -> bool:
        if node.bodies:
            return any(self._starts(inner) for body in node.bodies for inner in body.nodes)
        if node.op.rounds:
            return any(isinstance(size, Expr) for size in node.writes[0].type.known_shape or ())
        return any(t.type.value and t.type in self._rounded for t in node.writes) or loses_value(
            node
        )

    @cached_property
    def sizing(self) -> list[Node]:
        """Those of the nodes, at any depth, whose values become a tensor's shape."""
        found, pending = [], list(self.nodes)
        while pending:
            node = pending.pop()
            pending += (inner for body in node.bodies for inner in body.nodes)
            if not isinstance(node.op, Elementwise) and not all(t.type.value for t in node.writes):
                found.append(node)
        return found

    @cached_property
    def is_narrow(self) -> bool:
        """Whether a size passes through fewer than 32 bits, so that it may come out as anything."""
        return bool(self.sizing) and any(kind.dtype.bits < 32 for kind in self._rounded)

    @cached_property
    def is_inexact(self) -> bool:
        """Whether a size meets a fraction that floating point can only come near."""
        read = (t.type.value or () for node in (*self.nodes, *self.sizing) for t in node.reads)
        divides = any(
            n.op.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch" for n in self.sizing
        )
        return bool(self.sizing) and (divides or any(_is_inexact(e) for row in read for e in row))

    @cached_property
    def axes(self) -> list[Dim]:
        """The sizes that can be one element out."""
        found: dict[Dim, None] = {}
        for node in self.sizing:
            given = node.reads[0].type.known_shape or () if node.reads else ()
            made = (size for tensor in node.writes for size in tensor.type.known_shape or ())
            found.update((size, None) for size in made if size not in given and size != 1)
        return list(found)

    def replay(self, binding: Binding) -> ShapeCheck:
        """What these nodes make of numbers, for a binding at which the graph's assumptions hold."""
        if any(_overflows(kind, binding) for kind in self._wide):
            return ShapeCheck.DIFFERENT
        known: dict[Tensor, TensorType] = {}
        for node in self.nodes:
            if node.bodies:
                return ShapeCheck.DIFFERENT
            given = [known.get(t) or _at(t.type, binding) if t else None for t in node.inputs]
            try:
                found = Context(node.name, node.op, len(node.outputs)).run(given)
            except Conflict:
                return ShapeCheck.REFUSED
            except (Undetermined, TypeError, ValueError, LookupError, ArithmeticError):
                return ShapeCheck.DIFFERENT
            for tensor, kind in zip(node.outputs, found):
                if tensor and kind.known_shape != _at(tensor.type, binding).known_shape:
                    return ShapeCheck.DIFFERENT
                known.update({tensor: kind} if tensor else {})
        return ShapeCheck.SAME


_known: WeakKeyDictionary[Graph, NeedsConcreteShapes] = WeakKeyDictionary()


def needs_concrete_shapes(graph: Graph) -> NeedsConcreteShapes:
    if graph not in _known:
        _known[graph] = NeedsConcreteShapes(graph)
    return _known[graph]


def loses_value(node: Node) -> bool:
    """Whether it reads sizes alone, and has no formula for what it gives, as for a square root."""
    if node.op.random or not node.reads or not all(t.type.value for t in node.reads):
        return False
    is_symbolic = any(_is_symbolic(tensor.type) for tensor in node.reads)
    return is_symbolic and any(_lacks_values(tensor.type) for tensor in node.writes)


def _lacks_values(kind: TensorType) -> bool:
    return kind.small_shape is not None and 0 not in kind.small_shape and None in kind.elements()


def _is_symbolic(kind: TensorType) -> bool:
    return any(isinstance(element, Expr | Ratio) for element in kind.value or ())


def _may_round(kind: TensorType) -> bool:
    dtype = kind.dtype
    if not dtype.is_integer:
        return dtype.kind == "float" and _is_symbolic(kind)
    ends = (end for e in kind.value or () if isinstance(e, Expr) for end in (e.low, e.high))
    return dtype.bits < 32 and any(math.isinf(end) or stored_as(end, dtype) != end for end in ends)


def _is_inexact(element: Scalar) -> bool:
    if isinstance(element, Ratio):
        return not isinstance(element.bottom, int) or element.bottom.bit_count() != 1
    return isinstance(element, float) and not (element * 1024).is_integer()


def _overflows(kind: TensorType, binding: Binding) -> bool:
    numbers = (binding.exact(e) for e in kind.value or () if isinstance(e, Expr))
    return any(stored_as(number, kind.dtype) != number for number in numbers)


def _at(kind: TensorType, binding: Binding) -> TensorType:
    if kind.known_shape is None:
        return kind
    at = binding.substitute

    def value(element: Scalar) -> Scalar:
        if isinstance(element, Ratio):
            return scalars.ratio(at(element.top), at(element.bottom))
        return at(element) if isinstance(element, Expr) else element

    return kind.like(map(at, kind.shape)).with_values(kind.value and list(map(value, kind.value)))


def sizes_differ(symbolic: Binding, concrete: Binding) -> bool:
    """Whether inferring with numbers gave any tensor another shape than its formula does."""
    before, after = (dict(_shapes(binding, binding.graph)) for binding in (symbolic, concrete))
    return any(before.get(name, shape) != shape for name, shape in after.items())


def _shapes(binding: Binding, graph: Graph) -> Iterator[tuple[object, list[int | None]]]:
    for tensor in graph.tensors():
        yield (graph.name, tensor.name), list(map(binding.assumed, tensor.type.known_shape or ()))
    for body in (body for node in graph.nodes for body in node.bodies):
        yield from _shapes(binding, body)
