"""Folding within the bodies of If, Loop and their like.

A branch that runs `MatMul(x, Transpose(w))` transposes a weight, and a runtime does that once, when
it loads the model. So such nodes move out to the model's own graph, where they fold like any other.
The body then captures the result, and `w` is dropped if nothing else reads it.
"""

from collections import ChainMap
from collections.abc import MutableMapping
from dataclasses import replace

from liverange.ir.graph import Graph
from liverange.ir.passes import graph_pass
from liverange.ir.rewriter import MutableNode, Rewriter
from liverange.ir.tensors import Tensor

Constants = MutableMapping[Tensor, Tensor]
"""For a constant at any depth, the tensor of the model's own graph that it is."""


@graph_pass()
def hoist_constants(graph: Rewriter) -> None:
    hoister, constants = _Hoister(graph), {tensor: tensor for tensor in graph.constants}
    for node in graph.order():
        if node.bodies:
            needed = hoister.hoist_from(graph, node, constants)
            if new := [tensor for tensor in needed if tensor not in node.inputs]:
                graph.set_inputs(node, [*node.inputs, *new])
        elif _can_fold(node, constants):
            constants.update(zip(node.writes, node.writes))


def _can_fold(node: MutableNode, constants: Constants) -> bool:
    if node.kind == "Constant":
        return True
    is_constant = not node.op.random and all(tensor in constants for tensor in node.reads)
    return is_constant and all(isinstance(tensor.type.nbytes, int) for tensor in node.writes)


class _Hoister:
    def __init__(self, top: Rewriter) -> None:
        self.top = top
        self.moved: dict[tuple[object, ...], MutableNode] = {}
        """A loop has a body for each shape that its trips take, and they share their constants."""
        self.folded_inputs: set[Tensor] = set()

    def hoist_from(
        self, graph: Rewriter, node: MutableNode, constants: Constants
    ) -> dict[Tensor, None]:
        """Returns the constants that the node's bodies still read."""
        needed: dict[Tensor, None] = {}
        bodies = tuple(self._body(body, constants, needed) for body in node.bodies)
        own = len(node.inputs) - node.op.attrs.get("captures", 0)
        unneeded = self.folded_inputs.difference(needed)
        captured = [None if t and constants.get(t) in unneeded else t for t in node.inputs[own:]]
        if (bodies, captured) != (node.bodies, node.inputs[own:]):
            node.bodies = bodies
            graph.set_inputs(node, [*node.inputs[:own], *captured])
        return needed

    def _body(self, source: Graph, around: Constants, needed: dict[Tensor, None]) -> Graph:
        own = {inner: around[outer] for inner, outer in source.outer.items() if outer in around}
        body, constants = Rewriter(source), ChainMap(own, around)
        for node in body.order():
            if node.bodies:
                needed.update(self.hoist_from(body, node, constants))
            elif _can_fold(node, constants) and body.outputs.isdisjoint(node.writes):
                hoisted = dict(zip(node.writes, self._move(node, source, constants).writes))
                body.remove(node)
                body.inputs += hoisted
                body.outer.update(hoisted)
                own.update(hoisted)
        needed.update((outer, None) for tensor, outer in own.items() if body.uses(tensor))
        return body.finish()

    def _move(self, node: MutableNode, body: Graph, constants: Constants) -> MutableNode:
        inputs = tuple(tensor and constants[tensor] for tensor in node.inputs)
        key = (node.op, inputs, *(tensor and tensor.name for tensor in node.outputs))
        if key not in self.moved:
            outputs = (tensor and self._renamed(tensor, body) for tensor in node.outputs)
            self.moved[key] = self.top.add(node.op, inputs, *outputs, name=node.original.name)
            self.folded_inputs.update(filter(None, inputs))
        return self.moved[key]

    def _renamed(self, tensor: Tensor, body: Graph) -> Tensor:
        return replace(tensor, name=self.top.unique(f"{body.name}/{tensor.name.lstrip('/')}"))
