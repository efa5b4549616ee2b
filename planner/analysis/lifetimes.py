"""The lifetime analysis. Every byte count in liverange is a sum over the buffers made here."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from liverange.analysis.peaks import Span, Term, peak_terms
from liverange.analysis.storage import Storage
from liverange.ir.dims import Dim, maximum
from liverange.ir.graph import Graph, Node
from liverange.ir.tensors import Role, Tensor, Undetermined

ACTIVATION_ROLES = frozenset({Role.INPUT, Role.INTERMEDIATE, Role.OUTPUT})


@dataclass(slots=True, eq=False)
class Buffer:
    """Storage that one or more tensors share, alive from step `first` to step `last` inclusive.

    For `y = Relu(Reshape(x))` under `static`, one buffer holds x, its view, and then y.
    """

    size: Dim
    first: int
    last: int
    role: Role
    resident: bool = False
    tensors: list[Tensor] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.tensors[0].name

    @property
    def is_activation(self) -> bool:
        return self.role in ACTIVATION_ROLES


class Lifetimes:
    """The buffers of a graph under a target and in one order, with symbolic sizes."""

    def __init__(self, storage: Storage, steps: Sequence[Node] | None = None) -> None:
        self.storage = storage
        self.steps = tuple(storage.nodes if steps is None else steps)
        self.end = max(len(self.steps) - 1, 0)
        self.buffers: list[Buffer] = []
        self.buffer_of: dict[Tensor, Buffer] = {}
        """For every tensor of the run: weights, inputs, then the others as they are made."""
        self.scratch: dict[int, Dim] = {}
        """Bytes that a kernel or a body holds during one step."""
        self.bodies: dict[Node, list[Lifetimes]] = {}
        self._last_use = self._find_last_uses()
        self._first_step: dict[Tensor, int] = {}
        self._place_all()

    @property
    def graph(self) -> Graph:
        return self.storage.graph

    def span(self, tensor: Tensor) -> tuple[int, int]:
        """The first and last step of a tensor itself. Its buffer may live longer."""
        first = self._first_step.get(tensor, 0)
        if self.buffer_of[tensor].resident and tensor not in self._first_step:
            return 0, self.end
        return first, self._last_use.get(tensor, first)

    def role(self, tensor: Tensor) -> Role:
        return Role.WEIGHT if tensor in self.storage.constants else tensor.role

    @cached_property
    def peak_terms(self) -> list[Term]:
        """The steps that can hold the peak, each with all that is resident then."""
        return self._terms(self.buffers)

    @cached_property
    def activation_terms(self) -> list[Term]:
        """The same for inputs, intermediates, outputs and scratch alone."""
        return self._terms([buffer for buffer in self.buffers if buffer.is_activation])

    def transients(self) -> list[tuple[str, int, int, Dim]]:
        """What an arena holds, by name, first step, last step and size: buffers, then scratch."""
        spans = [(b.name, b.first, b.last, b.size) for b in self.buffers if not b.resident]
        steps, scratch = self.steps, self.scratch.items()
        return spans + [(f"{steps[step].name}:scratch", step, step, size) for step, size in scratch]

    def unpadded(self, step: int, activations_only: bool) -> Dim:
        """What is alive at a step, before alignment. It reads better than the exact term."""
        alive = (b for b in self.buffers if b.first <= step <= b.last)
        counted = (b for b in alive if b.is_activation or not activations_only)
        sizes = Counter(self.storage.owner(b.tensors[0]).type.nbytes or 0 for b in counted)
        return sum((size * count for size, count in sizes.items()), self.scratch.get(step, 0))

    def _terms(self, buffers: Sequence[Buffer]) -> list[Term]:
        spans: list[Span] = [(buffer.first, buffer.last, buffer.size) for buffer in buffers]
        spans += [(step, step, size) for step, size in self.scratch.items()]
        return peak_terms(spans, self.steps)

    def _find_last_uses(self) -> dict[Tensor, int]:
        uses = self.storage.uses
        last = {tensor: step for step, node in enumerate(self.steps) for tensor in uses(node)}
        return last | dict.fromkeys(self.storage.kept, self.end)

    def _place_all(self) -> None:
        storage = self.storage
        owner_last: dict[Tensor, int] = {}
        for tensor, step in self._last_use.items():
            owner = storage.owner(tensor)
            owner_last[owner] = max(step, owner_last.get(owner, 0))
        kept = set(map(storage.owner, storage.kept))
        by_owner: dict[Tensor, Buffer] = {}

        def place(tensor: Tensor, step: int, resident: bool = False) -> None:
            owner = storage.owner(tensor)
            buffer = by_owner.get(owner)
            if buffer is None:
                role = self.role(tensor)
                buffer = by_owner[owner] = Buffer(storage.size(owner), step, step, role, resident)
                self.buffers.append(buffer)
            elif buffer.role is Role.INTERMEDIATE:
                buffer.role = tensor.role
            buffer.last = (
                self.end if buffer.resident else max(step, owner_last.get(owner, 0), buffer.last)
            )
            buffer.tensors.append(tensor)
            self.buffer_of[tensor] = buffer

        for tensor in storage.resident:
            place(tensor, 0, resident=True)
        for tensor in self.graph.inputs:
            place(tensor, 0)
        for step, node in enumerate(self.steps):
            for owner in storage.reusable(node):
                if owner_last[owner] == step and owner not in kept and not by_owner[owner].resident:
                    by_owner[node.writes[0]] = by_owner[owner]
                    break
            for tensor in node.writes:
                if tensor not in storage.constants:
                    self._first_step[tensor] = step
                    place(tensor, step)
            if scratch := self._scratch_of(node):
                self.scratch[step] = scratch
        self._adopt_body_weights()

    def _scratch_of(self, node: Node) -> Dim:
        try:
            scratch = node.op.scratch(node, self.storage.target.name)
        except Undetermined:  # A rank is not known, which makes the plan a lower bound already.
            scratch = 0
        if not node.bodies:
            return scratch
        # A body's inputs belong to the graph around it, so no result may take their place.
        target = replace(self.storage.target, holds_inputs=True, folds_shapes=False)
        bodies = [Lifetimes(Storage(body, target)) for body in node.bodies]
        self.bodies[node] = bodies
        peaks = [body._own_peak(node.op.returns_body_outputs) for body in bodies]
        return scratch + node.op.body_bytes(node, peaks)

    def _own_peak(self, without_outputs: bool) -> Dim:
        """The peak of what a body allocates. Its inputs are counted where they were made."""
        outside = {Role.INPUT, Role.OUTPUT} if without_outputs else {Role.INPUT}
        own = [b for b in self.buffers if b.is_activation and b.role not in outside]
        return maximum(*(term.size for term in self._terms(own)))

    def _adopt_body_weights(self) -> None:
        for body in (body for bodies in self.bodies.values() for body in bodies):
            for inner in (buffer for buffer in body.buffers if buffer.resident):
                weights = [tensor for tensor in inner.tensors if body.role(tensor) is Role.WEIGHT]
                self.buffers.append(Buffer(inner.size, 0, self.end, inner.role, True, weights))
