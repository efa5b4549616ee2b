"""How a runtime that plans ahead, such as the target `static`, runs a quantised model.

A QDQ model spells an integer convolution `Quantize(Relu(Conv(Dequantize(x), Dequantize(w))))`. Run
as written it would need more than the float model. Such a runtime makes the group one operator from
integers to integers, so the floats between never exist and the weights stay quantised.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from liverange.ir.graph import Graph, Node
from liverange.ir.ops.elementwise import Elementwise
from liverange.ir.ops.quantised import DequantizeLinear, QuantizeLinear
from liverange.ir.tensors import Role, Tensor

_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
"""They can give floats from integers, and can take in what follows them."""
_CONVERSIONS = (DequantizeLinear, QuantizeLinear)
_CLAMPS = ("Clip", "Relu")
_EPILOGUES = ("Add", "BatchNormalization", *_CLAMPS)
_REARRANGING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def with_integer_groups(graph: Graph, given: Iterable[Tensor] = ()) -> Graph:
    """The graph itself if it dequantises nothing. `given` are a body's inputs that are weights."""
    return _Grouping(_quantised_once(graph), given).result() if _dequantises(graph) else graph


def _dequantises(graph: Graph) -> bool:
    if not any(0 < kind.dtype.bits <= 16 or kind.dtype.name == "int32" for kind in graph.types):
        return False
    return any(
        isinstance(node.op, DequantizeLinear) or any(map(_dequantises, node.bodies))
        for node in graph.nodes
    )


def _quantised_once(graph: Graph) -> Graph:
    """Some exporters give each reader of a tensor a pair of its own, all with the same scale."""
    needed = {*graph.outputs, *(t for node in graph.nodes if node.bodies for t in node.reads)}
    first: dict[object, Tensor] = {}
    same: dict[Tensor, Tensor] = {}
    nodes = []
    for node in graph.nodes:
        if not same.keys().isdisjoint(node.reads):
            node = replace(node, inputs=tuple(t and same.get(t, t) for t in node.inputs))
        if isinstance(node.op, QuantizeLinear):
            (own,) = node.writes
            earlier = first.setdefault((node.op, node.inputs), own)
            if earlier is not own and own not in needed:
                same[own] = earlier
                continue
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes)) if same else graph


class _Grouping:
    def __init__(self, graph: Graph, given: Iterable[Tensor]) -> None:
        self.graph, self.returned = graph, set(graph.outputs)
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for tensor in dict.fromkeys(node.reads):
                self.readers[tensor].append(node)
        self.constants = {t for t in graph.resident if t.role is Role.WEIGHT}
        self.constants.update(given)
        self.nodes: list[Node] = []
        self.stored: dict[Tensor, Tensor] = {}
        """For a dequantised tensor, the integers that it stands for."""
        self.waiting: dict[Tensor, Node] = {}
        """The nodes that would make those floats, in case a reader needs them."""
        self.carried: dict[Tensor, list[Tensor]] = {}
        """The scales and zero points that a reader of those integers needs too."""
        self.taken: set[Node] = set()

    def result(self) -> Graph:
        for node in self.graph.nodes:
            if node.op.name == "Constant" or self._is_constant(node):
                self.constants.update(node.writes)
            if node not in self.taken:
                self._add(node)
        for tensor in self.graph.outputs:
            self._make(tensor)
        return replace(self.graph, nodes=tuple(self.nodes))

    def _is_constant(self, node: Node) -> bool:
        return bool(node.reads) and not node.op.random and self.constants.issuperset(node.reads)

    def _add(self, node: Node) -> None:
        source = node.inputs[0] if node.inputs else None
        if isinstance(node.op, DequantizeLinear) and source:
            self._defer(node, source)
        elif source in self.stored and source and self._rearranges_weight(node):
            self._defer(node, self._rearranged(node, self.stored[source]))
        elif node.bodies:
            self._emit(replace(node, bodies=tuple(map(self._body, node.bodies))))
        elif self.stored.keys().isdisjoint(node.inputs):
            self._emit(node)
        else:
            self._group(node)

    def _body(self, body: Graph) -> Graph:
        weights = (
            t for t, at in body.outer.items() if at.role is Role.WEIGHT or at in self.constants
        )
        return with_integer_groups(body, weights)

    def _defer(self, node: Node, integers: Tensor) -> None:
        (floats,) = node.writes
        self.stored[floats], self.waiting[floats] = integers, node
        self.carried[floats] = self.carried.get(node.reads[0]) or node.reads[1:]

    def _rearranges_weight(self, node: Node) -> bool:
        return node.op.name in _REARRANGING and self._is_constant(node)

    def _rearranged(self, node: Node, integers: Tensor) -> Tensor:
        """Such a node can work on the integers instead, and is then folded."""
        if node.op.name == "Cast":
            return integers
        (floats,) = node.writes
        moved = Tensor(f"{floats.name} as {integers.dtype}", floats.type.like(dtype=integers.dtype))
        inputs = (integers, *node.inputs[1:])
        self.nodes.append(replace(node, name=moved.name, inputs=inputs, outputs=(moved,)))
        return moved

    def _group(self, node: Node) -> None:
        floats = [t for t in node.reads if t.dtype.kind == "float" and t not in self.constants]
        is_integer = all(tensor in self.stored for tensor in floats)
        tails = [self._tail(node, tensor) for tensor in node.writes if tensor.dtype.kind == "float"]
        if is_integer and all(tails):
            self._fuse(node, node.reads, tails)
        elif node.op.name in _PRODUCTS or isinstance(node.op, QuantizeLinear | Elementwise):
            self._fuse(node, node.reads, [])
        else:  # It works in floats, but still reads a weight as it is stored.
            self._fuse(node, [tensor for tensor in node.reads if tensor in self.constants], [])

    def _tail(self, head: Node, tensor: Tensor) -> list[Node]:
        """The nodes from an output up to its quantisation, if nothing else needs the floats."""
        allowed = _EPILOGUES if head.op.name in _PRODUCTS else _CLAMPS
        tail: list[Node] = []
        while tensor not in self.returned and len(self.readers[tensor]) == 1:
            (node,) = self.readers[tensor]
            others = [other for other in node.reads if other is not tensor]
            if len(node.writes) != 1 or not all(map(self._is_parameter, others)):
                break
            if isinstance(node.op, QuantizeLinear):
                widths = {t.dtype.bits for t in (self.stored.get(head.reads[0]), *node.writes) if t}
                return [] if head.op.view and len(widths) > 1 else [*tail, node]
            if node.op.name not in allowed or node.writes[0].type.like() != tensor.type.like():
                break
            tail.append(node)
            (tensor,) = node.writes
        return []

    def _is_parameter(self, tensor: Tensor) -> bool:
        """A weight, or one that a node further on makes from weights."""
        if tensor in self.constants:
            return True
        maker = self.graph.producers.get(tensor)
        is_step = maker and (maker.op.name == "Constant" or isinstance(maker.op, _CONVERSIONS))
        return bool(maker and is_step and all(map(self._is_parameter, maker.reads)))

    def _fuse(self, node: Node, absorbed: list[Tensor], tails: list[list[Node]]) -> None:
        followers = [each for tail in tails for each in tail]
        inner = {tensor for each in (node, *followers) for tensor in each.writes}
        parameters = [t for each in followers for t in each.reads if t not in inner]
        for tensor in parameters:
            self._bring_forward(tensor)
        self.taken.update(followers)
        stored = {t: self.stored[t] for t in (*absorbed, *parameters) if t in self.stored}
        extras = [*parameters, *(scale for tensor in stored for scale in self.carried[tensor])]
        inputs = tuple(t and stored.get(t, t) for t in (*node.inputs, *dict.fromkeys(extras)))
        ends = iter([tail[-1].writes[0] for tail in tails])
        outputs = tuple(next(ends, t) if t and t.dtype.kind == "float" else t for t in node.outputs)
        self._emit(replace(node, inputs=inputs, outputs=outputs))

    def _bring_forward(self, parameter: Tensor) -> None:
        if parameter not in self.constants:
            maker = self.graph.producers[parameter]
            for tensor in maker.reads:
                self._bring_forward(tensor)
            self.constants.update(maker.writes)
            self._add(maker)
            self.taken.add(maker)

    def _emit(self, node: Node) -> None:
        for tensor in node.reads:
            self._make(tensor)
        self.nodes.append(node)

    def _make(self, tensor: Tensor) -> None:
        if node := self.waiting.pop(tensor, None):
            self._emit(node)
