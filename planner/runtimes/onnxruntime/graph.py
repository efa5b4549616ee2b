"""A graph while ONNX Runtime's optimiser works on it.

Besides the nodes it keeps three things that decide the memory of a session: each node's number,
from which the order follows, what is known of each shape, and which weights were made and dropped.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import LATEST_OPSET, Op, find_op
from liverange.ir.passes import Invariant
from liverange.ir.rewriter import MutableNode, Rewriter, Rewritten, numbers_in, postorder
from liverange.ir.tensors import Role, Tensor, TensorType
from liverange.runtimes.onnxruntime import known_shapes
from liverange.runtimes.onnxruntime.known_shapes import Known, Operand

_DOMAINS = {"": "", "ms": "com.microsoft", "nchwc": "com.microsoft.nchwc"}
_PREFIXES = {domain: f"{short}." if short else "" for short, domain in _DOMAINS.items()}
# The runtime propagates values through these, where all of them are numbers.
_PROPAGATED = frozenset(
    {"Add", "Cast", "Concat", "Div", "Gather", "Mul", "Slice", "Squeeze", "Sub", "Unsqueeze"}
)
_NUMBER = attrgetter("number")

CONSTANTS_LIFTED = Invariant("no Constant node is left", lambda graph: not graph.kinds["Constant"])
ALL_HAVE_KERNELS = Invariant("no node waits for casts", lambda graph: not graph.without_kernel)


def kind_of(op: Op) -> str:
    """`Conv`, `ms.FusedConv` or `nchwc.Conv`."""
    return _PREFIXES.get(op.domain, f"{op.domain}.") + op.name


def names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


class NewWeight(NamedTuple):
    """A weight that the optimiser computes, and the copies that it holds meanwhile."""

    weight: Tensor
    sources: Sequence[Tensor]
    copies: Sequence[Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class Optimised(Rewritten):
    known: Mapping[Tensor, Known] = field(default_factory=dict)
    history: Sequence[NewWeight | Tensor] = ()
    """Each weight that was made, and each that was dropped, in order. Those that came with the
    model are the tensors of `source`."""
    in_arena: Sequence[int] = ()
    """The sizes of the packed weights that are taken from the arena."""


class OrtGraph(Rewriter):
    def __init__(self, source: Graph, protos: Sequence[Any] = ()) -> None:
        """`protos` are the ONNX graphs that may declare its shapes."""
        self._stale: set[MutableNode] = set()
        super().__init__(source)
        self._number_as_in_file(protos)
        opsets = (node.op.opset for node in source.nodes if not node.op.domain)
        self.opset = max(opsets, default=LATEST_OPSET)
        self.known: dict[Tensor, Known] = dict(known_shapes.declared_shapes(source, protos))
        self.borrowed: set[Tensor] = set()
        """For a body: the constants that belong to a graph around it."""
        self.history: list[NewWeight | Tensor] = []
        self.in_arena: list[int] = []
        self.folded: list[Node] = []
        self.without_kernel: set[MutableNode] = set()
        """Nodes that no rewrite may touch until they have been given casts."""
        self.names: dict[Tensor, str] = {}
        """For the tensors that are to be renamed."""
        self._originals: dict[Tensor, Tensor] = {}
        self._named: set[Tensor] = set()
        self._propagated: set[Tensor] = set()
        self._order: tuple[int, list[MutableNode]] = (-1, [])

    def _number_as_in_file(self, protos: Sequence[Any]) -> None:
        """The importer sorts a file whose nodes are out of order, and the runtime does not."""
        listed = (name for proto in protos for node in proto.node for name in node.output[:1])
        index = {name: position for position, name in enumerate(listed)}
        places, place = {}, 0
        for node in self.nodes:  # One from a function has no place, and follows the one before.
            place = places[node] = index.get(node.writes[0].name if node.writes else "", place)
        self.nodes = dict.fromkeys(sorted(places, key=places.__getitem__))
        for number, node in enumerate(self.nodes):
            node.number = number

    def kind_of(self, op: Op) -> str:
        return kind_of(op)

    def order(self) -> list[MutableNode]:
        """As the runtime would run it now. Its own version is GraphViewer's ReverseDFSFrom."""
        if self._order[0] != self.changes:
            consumers, producers = self.consumers, self.producers
            ends = [n for n in self.nodes if not any(t and consumers.get(t) for t in n.outputs)]

            def needs(node: MutableNode) -> list[MutableNode]:
                return sorted([producers[t] for t in node.inputs if t in producers], key=_NUMBER)

            self._order = self.changes, postorder(ends, needs)
        return self._order[1]

    def is_a(self, node: MutableNode, kinds: Collection[str]) -> bool:
        return node.kind in kinds and node not in self.without_kernel

    def shape(self, tensor: Tensor | None) -> Known:
        return self.known.get(tensor) if tensor else None

    def rank(self, tensor: Tensor | None) -> int | None:
        shape = self.shape(tensor)
        return None if shape is None else len(shape)

    def op(self, kind: str, /, **attrs: Any) -> Op:
        domain, _, name = kind.rpartition(".")
        rule = find_op(name, _DOMAINS[domain])
        assert rule is not None, kind
        return rule(1 if domain else self.opset, **attrs)

    def tensor(self, like: Tensor, label: str, kind: TensorType, shape: Known = None) -> Tensor:
        """A new tensor, which takes the name of `like` if that is gone in the end."""
        tensor = super().tensor(like, label, kind)
        self._originals[tensor], self.known[tensor] = self._originals.get(like, like), shape
        return tensor

    def weight(
        self, like: Tensor, label: str, kind: TensorType, copies: Sequence[Tensor] = ()
    ) -> Tensor:
        """A new weight that is computed from `like`."""
        tensor = self.tensor(like, label, kind)
        self.make_constant(tensor, [like], copies)
        return tensor

    def vector(self, like: Tensor, label: str, values: Iterable[int]) -> Tensor:
        tensor = Tensor(self.unique(f"{like.name} {label}"), TensorType.vector(values))
        self.make_constant(tensor, (), ())
        return tensor

    def make_constant(
        self, tensor: Tensor, sources: Sequence[Tensor], copies: Sequence[Tensor]
    ) -> None:
        self.constants[tensor], self.known[tensor] = None, known_shapes.as_written(tensor)
        self.history.append(NewWeight(tensor, sources, copies))
        self._stale.update(self.consumers[tensor])

    def borrow(self, given: Tensor, constant: Tensor) -> None:
        """An input of a body turns out to be a constant of the graph around it."""
        self.replace_uses(given, constant)
        if constant not in self.borrowed:
            self.borrowed.add(constant)
            self.inputs.append(constant)
        self.constants[constant], self.known[constant] = None, known_shapes.as_written(constant)
        self.names[given] = self.unique(f"{given.name} as given")

    def after_pass(self) -> None:
        """Infer what has changed, and drop the weights that nothing reads."""
        for node in self.order() if self._stale else ():
            self.infer(node)
        self._stale.clear()
        for tensor in [t for t in self.constants if not self.uses(t) and t not in self.borrowed]:
            del self.constants[tensor]
            self.history.append(tensor)

    def infer(self, node: MutableNode) -> None:
        if node not in self._stale:
            return
        self._stale.remove(node)
        operands = tuple([tensor and self._operand(tensor) for tensor in node.inputs])
        shapes = None if node.bodies else known_shapes.by_onnx(node.op, operands, len(node.outputs))
        if shapes is None:
            given = [(tensor, self.shape(tensor)) for tensor in node.reads]
            shapes = tuple(known_shapes.by_likeness(t, given) if t else None for t in node.outputs)
        for tensor, shape in zip(node.outputs, shapes):
            better = known_shapes.merged(self.shape(tensor), shape)
            if tensor and better != self.shape(tensor):
                self.known[tensor] = better
                self._stale.update(self.consumers[tensor])
        if self._is_propagated(node) and node.y not in self._propagated:
            self._propagated.add(node.y)
            self._stale.update(self.consumers[node.y])

    def _operand(self, tensor: Tensor) -> Operand:
        is_given = tensor in self.constants or tensor in self._propagated
        return Operand(tensor.dtype, self.shape(tensor), numbers_in(tensor) if is_given else None)

    def _is_propagated(self, node: MutableNode) -> bool:
        if node.kind == "Shape":
            shape, attrs = self.shape(node.x), node.op.attrs
            return known_shapes.is_fixed(shape and shape[attrs.get("start") : attrs.get("end")])
        return node.kind in _PROPAGATED and all(
            tensor in self._propagated or tensor in self.constants for tensor in node.reads
        )

    def changed(self, node: MutableNode) -> None:
        self._stale.add(node)
        self.changes += 1

    def _node_name(self, op: Op, output: Tensor) -> str:
        is_new = output in self._originals and output not in self._named
        self._named.add(output)
        return output.name if is_new else self.unique(f"{output.name} {op.name}")

    def finish(self, folds: bool = True) -> Optimised:
        """`folds` says whether all that can be folded has been."""
        resident = dict.fromkeys(self.source.resident) | self.constants
        kept = [t for t in resident if (self.uses(t) or not folds) and t not in self.borrowed]
        final = self._final_tensors([*self.inputs, *kept, *self.producers])
        nodes = self._frozen(final)
        fields = self._fields(nodes, final)
        fields["resident"] = tuple(final[tensor] for tensor in kept)
        return Optimised(
            **fields,
            folded=tuple(self.folded) if folds else None,
            numbers={frozen: node.number for frozen, node in nodes.items()},
            known={new: self.shape(old) for old, new in final.items()},
            history=self.history,
            in_arena=self.in_arena,
        )

    def _final_tensors(self, tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """Each with the name and the role that it ends with."""
        names = {tensor: self.names.get(tensor, tensor.name) for tensor in tensors}
        taken, final = set(names.values()), {}
        for tensor, name in names.items():
            original = self._originals.get(tensor)
            if original and original.name not in taken:
                taken.add(name := original.name)
            role = Role.WEIGHT if tensor in self.constants else tensor.role
            is_same = name == tensor.name and role is tensor.role
            final[tensor] = tensor if is_same else replace(tensor, name=name, role=role)
        return final
