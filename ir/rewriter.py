"""Editing a graph. Graphs are immutable, so a `Rewriter` holds one while passes change it.

    graph = Rewriter(source)
    relu = graph.only_consumer(conv.y, "Relu")
    graph.fuse([conv, relu], fused_op, conv.inputs)
    result = graph.finish()

Nodes may be added and removed in any order: `finish` sorts them again. passes.py runs the passes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import Op
from liverange.ir.tensors import Role, Tensor, TensorType

Item = TypeVar("Item", bound=Hashable)


def postorder(roots: Sequence[Item], needs: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """Each root after all that it needs, depth first. The last of any list is visited first."""
    stack = [(root, False) for root in roots]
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


@dataclass(frozen=True, eq=False, repr=False)
class Rewritten(Graph):
    """The graph that a runtime makes of a model's, and how its nodes came about."""

    source: Graph | None = None
    stands_for: Mapping[Node, Sequence[str]] = field(default_factory=dict)
    """The names of the model's nodes whose work each does. One that was added has none."""
    numbers: Mapping[Node, int] = field(default_factory=dict)
    """The order in which the runtime created the nodes, if that decides the order of its run."""
    folded: Sequence[Node] | None = None
    """The nodes that became weights, or None if constant folding is still to do."""


@dataclass(eq=False, slots=True)
class MutableNode:
    """A node within a `Rewriter`. Change its inputs and outputs only through that."""

    original: Node
    """For its name, its scope and all else that stays."""
    op: Op
    kind: str
    inputs: list[Tensor | None]
    outputs: list[Tensor | None]
    bodies: tuple[Graph, ...]
    number: int
    """Nodes are numbered as they are created."""
    position: float
    """Where it stands in the file. At infinity, it runs just before its first consumer."""
    stands_for: tuple[str, ...]

    @property
    def reads(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def writes(self) -> list[Tensor]:
        return [tensor for tensor in self.outputs if tensor is not None]

    @property
    def x(self) -> Tensor:
        return self.reads[0]

    @property
    def y(self) -> Tensor:
        return self.writes[0]

    def input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def other_input(self, tensor: Tensor) -> Tensor:
        return self.reads[self.reads[0] is tensor]


class Rewriter:
    def __init__(self, source: Graph) -> None:
        self.source = source
        self.nodes: dict[MutableNode, None] = {}
        self.kinds: Counter[str] = Counter()
        self.producers: dict[Tensor, MutableNode] = {}
        self.consumers: dict[Tensor, list[MutableNode]] = defaultdict(list)
        """A node stands here once for each of its inputs that is the tensor."""
        self.inputs, self.outputs = list(source.inputs), set(source.outputs)
        self.constants = dict.fromkeys(t for t in source.resident if t.role is Role.WEIGHT)
        self.outer = dict(source.outer)
        self.changes = self._count = 0
        self._taken = {t.name for t in source.tensors()} | {node.name for node in source.nodes}
        for position, node in enumerate(source.nodes):
            self._insert(node, position, (node.name,))

    # Queries.

    def kind_of(self, op: Op) -> str:
        """The name by which passes ask for such a node."""
        return op.name

    def order(self) -> list[MutableNode]:
        """The order in which passes go through the nodes."""
        return self._topological()

    def producer(self, tensor: Tensor | None, *kinds: str) -> MutableNode | None:
        node = self.producers.get(tensor) if tensor else None
        return node if node and self.is_a(node, kinds) else None

    def is_a(self, node: MutableNode, kinds: Collection[str]) -> bool:
        return node.kind in kinds

    def uses(self, tensor: Tensor) -> int:
        return len(self.consumers[tensor]) + (tensor in self.outputs)

    def only_consumer(self, tensor: Tensor, *kinds: str) -> MutableNode | None:
        """The one use of a tensor, if that is a node of these kinds."""
        consumers = self.consumers[tensor]
        is_only = len(consumers) == self.uses(tensor) == 1
        return consumers[0] if is_only and self.is_a(consumers[0], kinds) else None

    def values(self, tensor: Tensor | None) -> tuple[Any, ...] | None:
        """The elements of a small constant."""
        return numbers_in(tensor) if tensor and tensor in self.constants else None

    def scalar(self, tensor: Tensor | None) -> Any:
        values = self.values(tensor)
        return values[0] if values and len(values) == 1 else None

    def ints(self, node: MutableNode, attribute: str, index: int) -> tuple[int, ...] | None:
        """Integers that are an input in newer opsets and an attribute in older ones."""
        given = node.input(index)
        return self.values(given) if given else node.op.attrs.get(attribute)

    # Changes.

    def add(
        self, op: Op, inputs: Sequence[Tensor | None], *outputs: Tensor | None, name: str = ""
    ) -> MutableNode:
        """A node that stands for none of the model's, by default named after its output."""
        output = next(filter(None, outputs))
        node = Node(name or self._node_name(op, output), op, tuple(inputs), outputs, output.scope)
        return self._insert(node, math.inf, ())

    def fuse(
        self,
        nodes: Sequence[MutableNode],
        op: Op,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor | None] | None = None,
    ) -> MutableNode:
        """A new node in the place of these, with the first's name and the last's outputs."""
        made = tuple(nodes[-1].outputs if outputs is None else outputs)
        for node in nodes:
            self.remove(node)
        fused = replace(nodes[0].original, op=op, inputs=tuple(inputs), outputs=made)
        parts = tuple(name for node in nodes for name in node.stands_for)
        return self._insert(fused, _last_position(nodes), parts)

    def absorb(self, node: MutableNode, follower: MutableNode) -> None:
        """A node takes over the work and the output of its only consumer, and keeps its number."""
        self.remove(follower)
        self.set_output(node, 0, follower.y)
        node.position = _last_position([node, follower])
        node.stands_for += follower.stands_for

    def remove(self, node: MutableNode) -> None:
        del self.nodes[node]
        self.kinds[node.kind] -= 1
        for tensor in node.reads:
            self.consumers[tensor].remove(node)
        for tensor in node.writes:
            if self.producers.get(tensor) is node:
                del self.producers[tensor]
        self.changes += 1

    def prune(self, *tensors: Tensor) -> None:
        """Remove the producers of these, and so on upwards, as far as nothing else needs them."""
        waiting = list(tensors)
        while waiting:
            node = self.producers.get(waiting.pop())
            if node and not any(map(self.uses, node.writes)):
                self.remove(node)
                waiting += node.reads

    def set_inputs(self, node: MutableNode, inputs: Sequence[Tensor | None]) -> None:
        for tensor in node.reads:
            self.consumers[tensor].remove(node)
        node.inputs = list(inputs)
        for tensor in node.reads:
            self.consumers[tensor].append(node)
        self.changed(node)

    def set_input(self, node: MutableNode, index: int, tensor: Tensor | None) -> None:
        gap = [None] * (index - len(node.inputs))
        self.set_inputs(node, [*node.inputs[:index], *gap, tensor, *node.inputs[index + 1 :]])

    def set_output(self, node: MutableNode, index: int, tensor: Tensor) -> None:
        old, node.outputs[index] = node.outputs[index], tensor
        if old and self.producers.get(old) is node:
            del self.producers[old]
        self.producers[tensor] = node
        self.changed(node)

    def set_attrs(self, node: MutableNode, **attrs: Any) -> None:
        node.op = type(node.op)(node.op.opset, **{**node.op.attrs, **attrs})
        self.changed(node)

    def replace_uses(self, old: Tensor, new: Tensor) -> None:
        for node in dict.fromkeys(self.consumers[old]):
            self.set_inputs(node, [new if tensor is old else tensor for tensor in node.inputs])

    def bypass(self, node: MutableNode, source: Tensor) -> None:
        """Its consumers read `source` instead, unless it makes an output of the graph."""
        if node.y not in self.outputs and not any(map(self.uses, node.writes[1:])):
            self.replace_uses(node.y, source)
            self.remove(node)

    def tensor(self, like: Tensor, label: str, kind: TensorType) -> Tensor:
        """A new tensor in the module of `like`, and named after it."""
        name = self.unique(f"{like.name} {label}")
        return Tensor(name, kind, Role.INTERMEDIATE, like.scope, like.space)

    def unique(self, name: str) -> str:
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name

    def changed(self, node: MutableNode) -> None:
        self.changes += 1

    def after_pass(self) -> None:
        """For a subclass that keeps something up to date between passes."""

    def _node_name(self, op: Op, output: Tensor) -> str:
        return output.name

    def _insert(self, original: Node, position: float, stands_for: tuple[str, ...]) -> MutableNode:
        op, edges = original.op, (list(original.inputs), list(original.outputs), original.bodies)
        node = MutableNode(
            original, op, self.kind_of(op), *edges, self._count, position, stands_for
        )
        self._count += 1
        self.nodes[node] = None
        self.kinds[node.kind] += 1
        for tensor in node.reads:
            self.consumers[tensor].append(node)
        self.producers.update(dict.fromkeys(node.writes, node))
        self.changed(node)
        return node

    # The result.

    def finish(self) -> Graph:
        """The source itself if nothing has changed."""
        if self.changes == len(self.source.nodes):
            return self.source
        return Rewritten(**self._fields(self._frozen({}), {}))

    def _topological(self) -> list[MutableNode]:
        producers, nodes = self.producers, sorted(self.nodes, key=lambda node: node.position)
        return postorder(
            nodes[::-1], lambda node: [producers[t] for t in node.inputs[::-1] if t in producers]
        )

    def _frozen(self, renamed: Mapping[Any, Tensor]) -> dict[Node, MutableNode]:
        frozen = {}
        for node in self._topological():
            old, inputs = node.original, tuple([renamed.get(t, t) for t in node.inputs])
            new = (node.op, inputs, tuple([renamed.get(t, t) for t in node.outputs]), node.bodies)
            if new != (old.op, old.inputs, old.outputs, old.bodies):
                old = replace(old, op=node.op, inputs=inputs, outputs=new[2], bodies=node.bodies)
            frozen[old] = node
        return frozen

    def _fields(
        self, nodes: Mapping[Node, MutableNode], renamed: Mapping[Tensor, Tensor]
    ) -> dict[str, Any]:
        source = self.source
        roles = {**source.roles, **dict.fromkeys(self.inputs[len(source.inputs) :], Role.INPUT)}
        return {each.name: getattr(source, each.name) for each in fields(Graph)} | {
            "inputs": tuple(renamed.get(tensor, tensor) for tensor in self.inputs),
            "nodes": tuple(nodes),
            "outputs": tuple(renamed.get(tensor, tensor) for tensor in source.outputs),
            "roles": {renamed.get(tensor, tensor): role for tensor, role in roles.items()},
            "outer": {renamed.get(tensor, tensor): at for tensor, at in self.outer.items()},
            "source": source,
            "stands_for": {frozen: node.stands_for for frozen, node in nodes.items()},
        }


def _last_position(nodes: Sequence[MutableNode]) -> float:
    return max((node.position for node in nodes if node.position < math.inf), default=math.inf)


def numbers_in(tensor: Tensor) -> tuple[Any, ...] | None:
    """Its elements, if they are all known numbers."""
    values = tensor.type.value
    if values is None:
        return () if tensor.type.nbytes == 0 else None
    return values if all(isinstance(value, int | float) for value in values) else None
