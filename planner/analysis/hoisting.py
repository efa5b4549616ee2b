"""Folding within the bodies of If, Loop and their like.

A branch that runs `MatMul(x, Transpose(w))` transposes a weight, and a runtime does that once, when
it loads the model. So such nodes move out to the model's own graph, where they fold like any other.
The body then captures the result, and `w` is dropped if nothing else reads it.
"""

from collections import ChainMap
from collections.abc import Container, MutableMapping
from dataclasses import replace

from liverange.ir.graph import Graph, Node
from liverange.ir.tensors import Role, Tensor

Constants = MutableMapping[Tensor, Tensor]
"""For a constant at any depth, the tensor of the model's own graph that it is."""


def with_constants_hoisted(graph: Graph, never_folds: Container[str]) -> Graph:
    """The graph itself if no body has a node that reads constants alone."""
    if not any(node.bodies for node in graph.nodes):
        return graph
    hoister = _Hoister(never_folds, {tensor.name for tensor in graph.tensors()})
    constants = {tensor: tensor for tensor in graph.resident if tensor.role is Role.WEIGHT}
    for node in graph.nodes:
        if node.bodies:
            inner, needed = hoister.emptied(node, constants)
            made = [tensor for tensor in needed if tensor not in inner.inputs]
            node = replace(inner, inputs=(*inner.inputs, *made))
        elif hoister.can_fold(node, constants):
            constants.update(zip(node.writes, node.writes))
        hoister.nodes.append(node)
    return replace(graph, nodes=tuple(hoister.nodes)) if hoister.moved else graph


class _Hoister:
    def __init__(self, never_folds: Container[str], names: set[str]) -> None:
        self.never_folds, self.names = never_folds, names
        self.nodes: list[Node] = []
        self.moved: dict[tuple[object, ...], Node] = {}
        """A loop has a body for each shape that its trips take, and they share their constants."""
        self.spent: set[Tensor] = set()
        """What the moved nodes read."""

    def can_fold(self, node: Node, constants: Constants) -> bool:
        if node.op.name == "Constant":
            return True
        is_fixed = not (node.op.random or node.bodies or node.op.name in self.never_folds)
        is_sized = all(isinstance(tensor.type.nbytes, int) for tensor in node.writes)
        return is_fixed and is_sized and all(tensor in constants for tensor in node.reads)

    def emptied(self, node: Node, constants: Constants) -> tuple[Node, dict[Tensor, None]]:
        """The node without such nodes in its bodies, and the constants that those still read."""
        needed: dict[Tensor, None] = {}
        bodies = tuple(self._body(body, constants, needed) for body in node.bodies)
        own = len(node.inputs) - node.op.attrs.get("captures", 0)
        unneeded = self.spent.difference(needed)
        captured = (None if t and constants.get(t) in unneeded else t for t in node.inputs[own:])
        return replace(node, inputs=(*node.inputs[:own], *captured), bodies=bodies), needed

    def _body(self, body: Graph, around: Constants, needed: dict[Tensor, None]) -> Graph:
        own = {inner: around[outer] for inner, outer in body.outer.items() if outer in around}
        constants = ChainMap(own, around)
        nodes, given = [], dict[Tensor, Tensor]()
        for node in body.nodes:
            if node.bodies:
                node, deeper = self.emptied(node, constants)
                needed.update(deeper)
            elif self.can_fold(node, constants) and set(node.writes).isdisjoint(body.outputs):
                made = dict(zip(node.writes, self._move(node, body, constants).writes))
                given.update(made)
                own.update(made)
                continue
            nodes.append(node)
        read = (*body.outputs, *(tensor for node in nodes for tensor in node.reads))
        needed.update((own[tensor], None) for tensor in read if tensor in own)
        return replace(
            body,
            inputs=(*body.inputs, *given),
            nodes=tuple(nodes),
            roles={**body.roles, **dict.fromkeys(given, Role.INPUT)},
            outer={**body.outer, **given},
        )

    def _move(self, node: Node, body: Graph, constants: Constants) -> Node:
        inputs = tuple(tensor and constants[tensor] for tensor in node.inputs)
        key = (node.op, inputs, *(tensor and tensor.name for tensor in node.outputs))
        if key not in self.moved:
            outputs = tuple(tensor and self._renamed(tensor, body) for tensor in node.outputs)
            self.moved[key] = replace(node, inputs=inputs, outputs=outputs)
            self.nodes.append(self.moved[key])
            self.spent.update(filter(None, inputs))
        return self.moved[key]

    def _renamed(self, tensor: Tensor, body: Graph) -> Tensor:
        name = f"{body.name}/{tensor.name.lstrip('/')}"
        while name in self.names:
            name += "'"
        self.names.add(name)
        return replace(tensor, name=name)
