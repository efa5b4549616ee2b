"""The lifetime analysis. Every byte count in liverange is a sum over the buffers made here.

A tensor lives from the step that makes it to the last that uses it, and a buffer for as long as
any of its tensors. In `b = Relu(a); c = Tanh(b); d = Add(a, c)`, `a` lives through all three steps,
so `b` cannot take its place. But `b` dies as `c` is made, and a target that works in place puts
both in one buffer.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from liverange.analysis.aliasing import Storage
from liverange.analysis.layer_unfolding import written_out
from liverange.analysis.peaks import Term, peak_terms
from liverange.analysis.trace import Buffer, Trace
from liverange.ir import dtypes
from liverange.ir.graph import Graph, Node
from liverange.ir.symbolic.dims import Dim, maximum, total
from liverange.ir.tensors import Role, Space, Tensor, TensorType, Undetermined


class Lifetimes:
    """The buffers of a graph under a target and in one order, with symbolic sizes.

    `trace` is of the whole model. All else is of the graph as it is, which may be folded.
    """

    def __init__(self, storage: Storage, steps: Sequence[Node] | None = None) -> None:
        self.storage = storage
        self.steps = tuple(storage.nodes if steps is None else steps)
        self.end = max(len(self.steps) - 1, 0)
        self.buffers: list[Buffer] = []
        self.buffer_of: dict[Tensor, Buffer] = {}
        """For every tensor of the run: weights, inputs, then the others as they are made."""
        self.bodies: dict[Node, list[Lifetimes]] = {}
        self._last_use = self._find_last_uses()
        self._place_all()

    @property
    def graph(self) -> Graph:
        return self.storage.graph

    @cached_property
    def trace(self) -> Trace:
        """What happens on the device. Raises `Irregular` if a folded graph cannot tell."""
        return self.everywhere.within(Space.DEVICE)

    @cached_property
    def host_trace(self) -> Trace:
        return self.everywhere.within(Space.HOST)

    @cached_property
    def everywhere(self) -> Trace:
        """The device's buffers and the host's."""
        return written_out(Trace(self.steps, self.buffers), self.graph.blocks)

    @cached_property
    def unfolded(self) -> "Lifetimes":
        """The same with every tensor of the model."""
        whole = self.graph.unfolded
        return Lifetimes(Storage(whole(), self.storage.target)) if whole else self

    def span(self, tensor: Tensor) -> tuple[int, int]:
        """The first and last step of a tensor itself. Its buffer may live longer."""
        first = self._first_step.get(tensor)
        if first is None and self.buffer_of[tensor].resident:
            return 0, self.end
        return first or 0, self._last_use.get(tensor, first or 0)

    def role(self, tensor: Tensor) -> Role:
        return Role.WEIGHT if tensor in self.storage.constants else self.graph.role(tensor)

    def besides_weights(self) -> list[Tensor]:
        weight, constants = Role.WEIGHT, self.storage.constants
        return [t for t in self.buffer_of if t.role is not weight and t not in constants]

    @cached_property
    def peak_terms(self) -> list[Term]:
        """The steps that can hold the peak, each with all that is resident then."""
        return peak_terms(self.trace, self.trace.buffers)

    @cached_property
    def activation_terms(self) -> list[Term]:
        """The same for inputs, intermediates, outputs and scratch alone."""
        return peak_terms(self.trace, self.trace.activations)

    @cached_property
    def host_terms(self) -> list[Term]:
        """The same for the host's memory."""
        return peak_terms(self.host_trace, self.host_trace.buffers)

    def unpadded(self, step: int, activations_only: bool) -> Dim:
        """What is alive at a step, before alignment. It reads better than the exact term."""
        counted = (b for b in self.trace.alive_at(step) if b.is_activation or not activations_only)
        sizes = Counter(self.storage.owner(b.tensors[0]).type.nbytes or 0 for b in counted)
        return total(size * count for size, count in sizes.items())

    @cached_property
    def _first_step(self) -> dict[Tensor, int]:
        made = ((t, step) for step, node in enumerate(self.steps) for t in node.outputs)
        return {t: step for t, step in made if t and t not in self.storage.constants}

    def _find_last_uses(self) -> dict[Tensor, int]:
        holds = self.storage.target.holds_variables
        uses = [node.inputs + node.holds if holds else node.inputs for node in self.steps]
        last = {t: step for step, tensors in enumerate(uses) for t in tensors if t is not None}
        last.update(dict.fromkeys(self.storage.kept, self.end))
        return last

    def _place_all(self) -> None:
        storage, buffer_of, buffers = self.storage, self.buffer_of, self.buffers
        owners, constants, roles = storage.owners, storage.constants, self.graph.own_roles
        ends = self._last_use.copy()  # For an owner, with those of its views.
        for tensor, owner in owners.items():
            if ends.get(tensor, 0) >= ends.get(owner, 0):
                ends[owner] = ends.get(tensor, 0)
        kept, given = set(map(storage.owner, storage.kept)), self._place_given(ends)
        with_scratch, size_of = storage.with_scratch, storage.size
        for step, node in enumerate(self.steps):
            buffer = None
            for owner in storage.reusable(node) if node.op.in_place else ():
                if ends[owner] == step and owner not in kept and not buffer_of[owner].resident:
                    buffer = buffer_of[owner]
                    break
            for output in node.outputs:
                if output is None or output in constants:
                    continue
                owner, role = owners.get(output, output), roles.get(output, output.role)
                last = ends.get(owner, step)
                if owner is not output:
                    buffer = buffer_of.get(owner) or given[owner]
                if buffer is None:
                    buffer = Buffer(size_of(output), step, last, role, False, [output])
                    buffers.append(buffer)
                else:
                    buffer.take(output, role, max(step, last))
                buffer_of[output], buffer = buffer, None
            if node in with_scratch:
                buffers += self._scratch(node, step)
        self._adopt_body_weights()

    def _place_given(self, ends: dict[Tensor, int]) -> dict[Tensor, Buffer]:
        """What is there before the first step, by its owner, which may have been folded away."""
        storage, by_owner = self.storage, dict[Tensor, Buffer]()
        for tensors, resident in ((storage.resident, True), (self.graph.inputs, False)):
            for tensor in tensors:
                owner = storage.owner(tensor)
                if owner not in by_owner:
                    last, role = self.end if resident else ends.get(owner, 0), self.role(tensor)
                    by_owner[owner] = Buffer(storage.size(owner), 0, last, role, resident, [])
                    self.buffers.append(by_owner[owner])
                self.buffer_of[tensor] = by_owner[owner]
                by_owner[owner].tensors.append(tensor)
        return by_owner

    def _scratch(self, node: Node, step: int) -> list[Buffer]:
        """A buffer for each allocation that a kernel, or a node's bodies, hold during one step."""
        try:
            sizes = list(self.storage.target.scratch(node))
        except Undetermined:  # A rank is not known, which makes the plan a lower bound already.
            sizes = []
        if node.bodies:
            # A body's inputs belong to the graph around it, so no result may take their place.
            target = replace(self.storage.target, holds_inputs=True, folds_shapes=False)
            bodies = self.bodies[node] = [Lifetimes(Storage(body, target)) for body in node.bodies]
            peaks = [body._own_peak(node.op.returns_body_outputs) for body in bodies]
            sizes.append(node.op.body_bytes(node, peaks))
        buffers = []
        for index, size in enumerate(size for size in sizes if size != 0):
            name, kind = f"{node.name}:scratch{index or ''}", TensorType(dtypes.UINT8, (size,))
            tensor = Tensor(name, kind, Role.SCRATCH, node.scope)
            buffers.append(Buffer(size, step, step, Role.SCRATCH, False, [tensor]))
        return buffers

    def _own_peak(self, without_outputs: bool) -> Dim:
        """The peak of what a body allocates. Its inputs are counted where they were made."""
        outside = {Role.INPUT, Role.OUTPUT} if without_outputs else {Role.INPUT}
        own = [buffer for buffer in self.trace.activations if buffer.role not in outside]
        return maximum(*(term.size for term in peak_terms(self.trace, own)))

    def _adopt_body_weights(self) -> None:
        inner = (b for bodies in self.bodies.values() for body in bodies for b in body.buffers)
        self.buffers[:0] = [replace(buffer, last=self.end) for buffer in inner if buffer.resident]
