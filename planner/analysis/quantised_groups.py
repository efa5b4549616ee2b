"""How a runtime that plans ahead, such as the target `static`, runs a quantised model.

A QDQ model spells an integer convolution `Quantize(Relu(Conv(Dequantize(x), Dequantize(w))))`. Run
as written it would need more than the float model. Such a runtime makes the group one operator from
integers to integers, so the floats between never exist and the weights stay quantised.
"""

import math

from liverange.ir.graph import Graph
from liverange.ir.ops.elementwise import Elementwise
from liverange.ir.ops.quantised import DequantizeLinear, QuantizeLinear
from liverange.ir.passes import graph_pass, run_passes
from liverange.ir.rewriter import MutableNode, Rewriter
from liverange.ir.tensors import Role, Tensor

_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
"""They can give floats from integers, and can take in what follows them."""
_CLAMPS = ("Clip", "Relu")
_EPILOGUES = ("Add", "BatchNormalization", *_CLAMPS)
_REARRANGING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


@graph_pass()
def merge_equal_quantisations(graph: Rewriter) -> None:
    """Some exporters give each consumer of a tensor a pair of its own, all with the same scale."""
    first: dict[object, Tensor] = {}
    for node in [node for node in graph.nodes if isinstance(node.op, QuantizeLinear)]:
        earlier = first.setdefault((node.op, *node.inputs), node.y)
        if earlier is not node.y and not any(each.bodies for each in graph.consumers[node.y]):
            graph.bypass(node, earlier)


@graph_pass()
def group_on_integers(graph: Rewriter) -> None:
    _Grouping(graph).run()


PASSES = (merge_equal_quantisations, group_on_integers)


class _Grouping:
    def __init__(self, graph: Rewriter) -> None:
        self.graph, self.constants = graph, set(graph.constants)
        self.integers: dict[Tensor, list[Tensor]] = {}
        """For a dequantised tensor: the integers that it stands for, their scale and zero point."""

    def run(self) -> None:
        graph = self.graph
        others = [node for node in graph.order() if not self._defer(node)]
        for node in others:
            if node.bodies:
                node.bodies = tuple(map(self._body, node.bodies))
                graph.changed(node)
            elif node in graph.nodes and not self.integers.keys().isdisjoint(node.inputs):
                self._group(node)
        for floats in reversed(self.integers):
            if not graph.uses(floats) and floats in graph.producers:
                graph.remove(graph.producers[floats])

    def _defer(self, node: MutableNode) -> bool:
        """Whether it only makes floats of integers. It then runs only if a consumer needs those."""
        is_constant = node.reads and not node.op.random and self.constants.issuperset(node.reads)
        if is_constant or node.kind == "Constant":
            self.constants.update(node.writes)
        if isinstance(node.op, DequantizeLinear):
            self.integers[node.y] = node.reads
        elif is_constant and node.kind in _REARRANGING and node.x in self.integers:
            stored, *scales = self.integers[node.x]
            if node.kind != "Cast":  # It can work on the integers instead, and is then folded.
                kind = node.y.type.like(dtype=stored.dtype)
                moved = self.graph.tensor(node.y, f"as {stored.dtype}", kind)
                stored = self.graph.add(node.op, [stored, *node.inputs[1:]], moved).y
            self.integers[node.y] = [stored, *scales]
        else:
            return False
        node.position = math.inf
        return True

    def _body(self, source: Graph) -> Graph:
        body = Rewriter(source)
        for inner, outer in source.outer.items():
            if outer.role is Role.WEIGHT or outer in self.constants:
                body.constants[inner] = None
        run_passes(body, PASSES)
        return body.finish()

    def _group(self, node: MutableNode) -> None:
        floats = [t for t in node.reads if t.dtype.kind == "float" and t not in self.constants]
        is_integer = all(tensor in self.integers for tensor in floats)
        tails = [self._tail(node, tensor) for tensor in node.writes if tensor.dtype.kind == "float"]
        if is_integer and all(tails):
            self._fuse(node, node.reads, tails)
        elif node.kind in _PRODUCTS or isinstance(node.op, QuantizeLinear | Elementwise):
            self._fuse(node, node.reads, [])
        else:  # It works in floats, but still reads a weight as it is stored.
            self._fuse(node, [tensor for tensor in node.reads if tensor in self.constants], [])

    def _tail(self, head: MutableNode, tensor: Tensor) -> list[MutableNode]:
        """The nodes from an output up to its quantisation, if nothing else needs the floats."""
        allowed = _EPILOGUES if head.kind in _PRODUCTS else _CLAMPS
        tail: list[MutableNode] = []
        while tensor not in self.graph.outputs and len(set(self.graph.consumers[tensor])) == 1:
            node = self.graph.consumers[tensor][0]
            if len(node.writes) != 1 or not self.constants.issuperset(set(node.reads) - {tensor}):
                break
            if isinstance(node.op, QuantizeLinear):
                widths = {t.dtype.bits for t in (*self.integers.get(head.x, ())[:1], node.y)}
                return [] if head.op.view and len(widths) > 1 else [*tail, node]
            if node.kind not in allowed or node.y.type.like() != tensor.type.like():
                break
            tail.append(node)
            tensor = node.y
        return []

    def _fuse(
        self, node: MutableNode, absorbed: list[Tensor], tails: list[list[MutableNode]]
    ) -> None:
        followers = [each for tail in tails for each in tail]
        inner = {tensor for each in (node, *followers) for tensor in each.writes}
        parameters = [t for each in followers for t in each.reads if t not in inner]
        stored = {t: self.integers[t][0] for t in (*absorbed, *parameters) if t in self.integers}
        extras = [*parameters, *(scale for tensor in stored for scale in self.integers[tensor][1:])]
        inputs = [t and stored.get(t, t) for t in (*node.inputs, *dict.fromkeys(extras))]
        ends = iter([tail[-1].y for tail in tails])
        outputs = [next(ends, t) if t and t.dtype.kind == "float" else t for t in node.outputs]
        fused = self.graph.fuse([node, *followers], node.op, inputs, outputs)
        fused.position, fused.stands_for = node.position, node.stands_for
