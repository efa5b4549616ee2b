"""A graph while ONNX Runtime's optimiser works on it.

Besides the nodes it keeps three things that decide the memory of a session: each node's number,
from which the order follows, what is known of each shape, and which weights were made and dropped.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from liverange.analysis.rewritten import Rewritten
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import LATEST_OPSET, Op, find_op
from liverange.ir.tensors import Role, Tensor, TensorType
from liverange.runtimes.onnxruntime import known_shapes
from liverange.runtimes.onnxruntime.known_shapes import Known, Operand
from liverange.runtimes.onnxruntime.order import needs_first

_DOMAINS = {"": "", "ms": "com.microsoft", "nchwc": "com.microsoft.nchwc"}
_PREFIXES = {domain: f"{short}." if short else "" for short, domain in _DOMAINS.items()}
# The runtime follows values through these, where all of them are numbers.
_FOLLOWED = frozenset(
    {"Add", "Cast", "Concat", "Div", "Gather", "Mul", "Slice", "Squeeze", "Sub", "Unsqueeze"}
)


def kind_of(op: Op) -> str:
    """`Conv`, `ms.FusedConv` or `nchwc.Conv`."""
    return _PREFIXES.get(op.domain, f"{op.domain}.") + op.name


def names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


class Made(NamedTuple):
    """A weight that the optimiser computes, and the copies that it holds meanwhile."""

    weight: Tensor
    sources: Sequence[Tensor]
    copies: Sequence[Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class Optimised(Rewritten):
    known: Mapping[Tensor, Known] = field(default_factory=dict)
    history: Sequence[Made | Tensor] = ()
    """Each weight that was made, and each that was dropped, in order. Those that came with the
    model are the tensors of `source`."""
    in_arena: Sequence[int] = ()
    """The sizes of the packed weights that are taken from the arena."""


@dataclass(eq=False, slots=True)
class Step:
    """A node that can be changed."""

    node: Node
    """For its name, its scope and all else that stays."""
    op: Op
    kind: str
    inputs: list[Tensor | None]
    outputs: list[Tensor | None]
    number: int
    place: float
    """Where it stands in the file. One that was added has no place, and runs when needed."""
    stands_for: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.node.name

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

    def besides(self, tensor: Tensor) -> Tensor:
        """The other of its two inputs."""
        return self.reads[self.reads[0] is tensor]


class Draft:
    def __init__(
        self, graph: Graph, constants: Iterable[Tensor], protos: Sequence[Any] = ()
    ) -> None:
        """`protos` are the ONNX graphs that may declare its shapes."""
        self.graph = graph
        self.opset = max((n.op.opset for n in graph.nodes if not n.op.domain), default=LATEST_OPSET)
        self.steps: dict[Step, None] = {}
        self.kinds: Counter[str] = Counter()
        self.makers: dict[Tensor, Step] = {}
        self.readers: dict[Tensor, list[Step]] = defaultdict(list)
        """A step stands here once for each of its inputs that is the tensor."""
        self.outputs = set(graph.outputs)
        self.constants = dict.fromkeys(constants)
        self.known: dict[Tensor, Known] = dict(known_shapes.declared_shapes(graph, protos))
        self.borrowed: set[Tensor] = set()
        """For a body: the constants that belong to a graph around it."""
        self.history: list[Made | Tensor] = []
        self.in_arena: list[int] = []
        self.folded: list[Node] = []
        self.changes = 0
        self.without_kernel: set[Step] = set()
        """Steps that no rewrite may touch until they have been given casts."""
        self.names: dict[Tensor, str] = {}
        """For the tensors that are to be renamed."""
        self._originals: dict[Tensor, Tensor] = {}
        self._named: set[Tensor] = set()
        self._followed: set[Tensor] = set()
        self._stale: set[Step] = set()
        self._count = 0
        self._taken = {tensor.name for tensor in graph.tensors()} | {n.name for n in graph.nodes}
        self._order: tuple[int, list[Step]] = (-1, [])
        for place, node in enumerate(graph.nodes):
            self._insert(node, place, (node.name,))

    # What there is.

    def order(self) -> list[Step]:
        """As the runtime would run it now, which is also how its rewrites go through it."""
        if self._order[0] != self.changes:
            readers, makers = self.readers, self.makers
            ends = [s for s in self.steps if not any(t and readers.get(t) for t in s.outputs)]

            def needs(step: Step) -> list[Step]:
                return sorted([makers[t] for t in step.inputs if t in makers], key=_number)

            self._order = self.changes, needs_first(ends, needs)
        return self._order[1]

    def maker(self, tensor: Tensor | None, *kinds: str) -> Step | None:
        step = self.makers.get(tensor) if tensor else None
        return step if step and self.is_a(step, kinds) else None

    def is_a(self, step: Step, kinds: Collection[str]) -> bool:
        return step.kind in kinds and step not in self.without_kernel

    def uses(self, tensor: Tensor) -> int:
        return len(self.readers[tensor]) + (tensor in self.outputs)

    def only_reader(self, tensor: Tensor, *kinds: str) -> Step | None:
        """The one use of a tensor, if that is a step of these kinds."""
        readers = self.readers[tensor]
        is_only = len(readers) == self.uses(tensor) == 1
        return readers[0] if is_only and self.is_a(readers[0], kinds) else None

    def shape(self, tensor: Tensor | None) -> Known:
        return self.known.get(tensor) if tensor else None

    def rank(self, tensor: Tensor | None) -> int | None:
        shape = self.shape(tensor)
        return None if shape is None else len(shape)

    def values(self, tensor: Tensor | None) -> tuple[Any, ...] | None:
        """The elements of a small constant."""
        return _numbers(tensor) if tensor and tensor in self.constants else None

    def scalar(self, tensor: Tensor | None) -> Any:
        values = self.values(tensor)
        return values[0] if values and len(values) == 1 else None

    def ints(self, step: Step, attribute: str, index: int) -> tuple[int, ...] | None:
        """Integers that are an input in newer opsets and an attribute in older ones."""
        given = step.input(index)
        return self.values(given) if given else step.op.attrs.get(attribute)

    # Changes.

    def op(self, kind: str, /, **attrs: Any) -> Op:
        domain, _, name = kind.rpartition(".")
        rule = find_op(name, _DOMAINS[domain])
        assert rule is not None, kind
        return rule(1 if domain else self.opset, **attrs)

    def add(
        self, op: Op, inputs: Sequence[Tensor | None], *outputs: Tensor, name: str = ""
    ) -> Step:
        """A step that stands for none of the model's, named after what it makes."""
        output = outputs[0]
        is_new = output in self._originals and output not in self._named
        name = name or (output.name if is_new else self._free(f"{output.name} {op.name}"))
        self._named.add(output)
        return self._insert(Node(name, op, tuple(inputs), outputs, output.scope), math.inf, ())

    def fuse(
        self,
        steps: Sequence[Step],
        op: Op,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor | None] | None = None,
    ) -> Step:
        """A new step in the place of these, with the first's name and the last's outputs."""
        made = tuple(steps[-1].outputs if outputs is None else outputs)
        for step in steps:
            self.remove(step)
        node = replace(steps[0].node, op=op, inputs=tuple(inputs), outputs=made)
        parts = tuple(name for step in steps for name in step.stands_for)
        return self._insert(node, _last(steps), parts)

    def absorb(self, step: Step, follower: Step) -> None:
        """A step takes over the work and the output of its only reader, and keeps its number."""
        self.remove(follower)
        self.set_output(step, 0, follower.y)
        step.place = _last([step, follower])
        step.stands_for += follower.stands_for

    def remove(self, step: Step) -> None:
        del self.steps[step]
        self.kinds[step.kind] -= 1
        for tensor in step.reads:
            self.readers[tensor].remove(step)
        for tensor in step.writes:
            if self.makers.get(tensor) is step:
                del self.makers[tensor]
        self.changes += 1

    def prune(self, *tensors: Tensor) -> None:
        """Remove what makes these, and so on upwards, as far as nothing else needs it."""
        waiting = list(tensors)
        while waiting:
            step = self.makers.get(waiting.pop())
            if step and not any(map(self.uses, step.writes)):
                self.remove(step)
                waiting += step.reads

    def set_inputs(self, step: Step, inputs: Sequence[Tensor | None]) -> None:
        for tensor in step.reads:
            self.readers[tensor].remove(step)
        step.inputs = list(inputs)
        for tensor in step.reads:
            self.readers[tensor].append(step)
        self._touch(step)

    def set_input(self, step: Step, index: int, tensor: Tensor | None) -> None:
        gap = [None] * (index - len(step.inputs))
        self.set_inputs(step, [*step.inputs[:index], *gap, tensor, *step.inputs[index + 1 :]])

    def set_output(self, step: Step, index: int, tensor: Tensor) -> None:
        old, step.outputs[index] = step.outputs[index], tensor
        if old and self.makers.get(old) is step:
            del self.makers[old]
        self.makers[tensor] = step
        self._touch(step)

    def set_attrs(self, step: Step, **attrs: Any) -> None:
        step.op = type(step.op)(step.op.opset, **{**step.op.attrs, **attrs})
        self._touch(step)

    def redirect(self, old: Tensor, new: Tensor) -> None:
        for step in dict.fromkeys(self.readers[old]):
            self.set_inputs(step, [new if tensor is old else tensor for tensor in step.inputs])

    def bypass(self, step: Step, source: Tensor) -> None:
        """Its readers take `source`, unless it makes an output of the graph."""
        if step.y not in self.outputs and not any(map(self.uses, step.writes[1:])):
            self.redirect(step.y, source)
            self.remove(step)

    def tensor(self, like: Tensor, label: str, kind: TensorType, shape: Known = None) -> Tensor:
        """A new tensor, which takes the name of `like` if that is gone in the end."""
        name = self._free(f"{like.name} {label}")
        tensor = Tensor(name, kind, Role.INTERMEDIATE, like.scope, like.space)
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
        tensor = Tensor(self._free(f"{like.name} {label}"), TensorType.vector(values))
        self.make_constant(tensor, (), ())
        return tensor

    def make_constant(
        self, tensor: Tensor, sources: Sequence[Tensor], copies: Sequence[Tensor]
    ) -> None:
        self.constants[tensor], self.known[tensor] = None, known_shapes.as_written(tensor)
        self.history.append(Made(tensor, sources, copies))
        self._stale.update(self.readers[tensor])

    def borrow(self, given: Tensor, constant: Tensor) -> None:
        """An input of a body turns out to be a constant of the graph around it."""
        self.redirect(given, constant)
        self.borrowed.add(constant)
        self.constants[constant], self.known[constant] = None, known_shapes.as_written(constant)
        self.names[given] = self._free(f"{given.name} as given")

    def settle(self) -> None:
        """After a pass: infer what has changed, and drop the weights that nothing reads."""
        for step in self.order() if self._stale else ():
            self.infer(step)
        self._stale.clear()
        for tensor in [t for t in self.constants if not self.uses(t) and t not in self.borrowed]:
            del self.constants[tensor]
            self.history.append(tensor)

    def infer(self, step: Step) -> None:
        if step not in self._stale:
            return
        self._stale.remove(step)
        operands = tuple([tensor and self._operand(tensor) for tensor in step.inputs])
        shapes = (
            None if step.node.bodies else known_shapes.by_onnx(step.op, operands, len(step.outputs))
        )
        if shapes is None:
            given = [(tensor, self.shape(tensor)) for tensor in step.reads]
            shapes = tuple(known_shapes.by_likeness(t, given) if t else None for t in step.outputs)
        for tensor, shape in zip(step.outputs, shapes):
            if tensor and (better := known_shapes.merged(self.shape(tensor), shape)) != self.shape(
                tensor
            ):
                self.known[tensor] = better
                self._stale.update(self.readers[tensor])
        if self._is_followed(step) and step.y not in self._followed:
            self._followed.add(step.y)
            self._stale.update(self.readers[step.y])

    def _operand(self, tensor: Tensor) -> Operand:
        is_given = tensor in self.constants or tensor in self._followed
        return Operand(tensor.dtype, self.shape(tensor), _numbers(tensor) if is_given else None)

    def _is_followed(self, step: Step) -> bool:
        if step.kind == "Shape":
            shape, attrs = self.shape(step.x), step.op.attrs
            return known_shapes.is_fixed(shape and shape[attrs.get("start") : attrs.get("end")])
        return step.kind in _FOLLOWED and all(
            tensor in self._followed or tensor in self.constants for tensor in step.reads
        )

    def _insert(self, node: Node, place: float, stands_for: tuple[str, ...]) -> Step:
        edges = list(node.inputs), list(node.outputs)
        step = Step(node, node.op, kind_of(node.op), *edges, self._count, place, stands_for)
        self._count += 1
        self.steps[step] = None
        self.kinds[step.kind] += 1
        for tensor in step.reads:
            self.readers[tensor].append(step)
        self.makers.update(dict.fromkeys(step.writes, step))
        self._touch(step)
        return step

    def _touch(self, step: Step) -> None:
        self._stale.add(step)
        self.changes += 1

    def _free(self, name: str) -> str:
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name

    # The result.

    def finished(self, folds: bool) -> Optimised:
        """`folds` says whether all that can be folded has been."""
        graph, makers = self.graph, self.makers
        by_place = sorted(self.steps, key=lambda step: step.place)
        steps = needs_first(
            by_place[::-1], lambda s: [makers[t] for t in s.reads[::-1] if t in makers]
        )
        resident = dict.fromkeys(graph.resident) | self.constants
        kept = [t for t in resident if (self.uses(t) or not folds) and t not in self.borrowed]
        given = [*graph.inputs, *(t for t in self.constants if t in self.borrowed)]
        final = self._final_tensors([*given, *kept, *makers])

        def node_of(step: Step) -> Node:
            inputs, outputs = (
                tuple([t and final[t] for t in side]) for side in (step.inputs, step.outputs)
            )
            return replace(step.node, op=step.op, inputs=inputs, outputs=outputs)

        nodes = {node_of(step): step for step in steps}
        changed: dict[str, Any] = {
            "inputs": tuple(final[tensor] for tensor in given),
            "nodes": tuple(nodes),
            "resident": tuple(final[tensor] for tensor in kept),
            "outputs": tuple(final[tensor] for tensor in graph.outputs),
            "roles": {final[t]: role for t, role in graph.roles.items() if t in final},
            "outer": {final[t]: around for t, around in graph.outer.items() if t in final},
        }
        return Optimised(
            **{each.name: getattr(graph, each.name) for each in fields(Graph)} | changed,
            source=graph,
            folded=tuple(self.folded) if folds else None,
            numbers={node: step.number for node, step in nodes.items()},
            stands_for={node: step.stands_for for node, step in nodes.items()},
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


def _number(step: Step) -> int:
    return step.number


def _last(steps: Sequence[Step]) -> float:
    return max((step.place for step in steps if step.place < math.inf), default=math.inf)


def _numbers(tensor: Tensor) -> tuple[Any, ...] | None:
    values = tensor.type.value
    if values is None:
        return () if tensor.type.nbytes == 0 else None
    return values if all(isinstance(value, int | float) for value in values) else None
