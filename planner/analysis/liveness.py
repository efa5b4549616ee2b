"""The lifetime analysis. Every byte count in liverange is a sum over the buffers made here.

A tensor lives from the step that makes it to the last that uses it, and a buffer for as long as
any of its tensors. In `b = Relu(a); c = Tanh(b); d = Add(a, c)`, `a` lives through all three steps,
so `b` cannot take its place. But `b` dies as `c` is made, and a target that works in place puts
both in one buffer.

The nodes in a body of If, Loop or Scan are steps of the same trace, just before the node that runs
them. That node's inputs and outputs are alive throughout.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from liverange.analysis.aliasing import Storage
from liverange.analysis.layer_unfolding import unfolded_trace
from liverange.analysis.peaks import Term, peak_terms
from liverange.analysis.trace import Buffer, Trace
from liverange.ir import dtypes
from liverange.ir.graph import Graph, Node
from liverange.ir.symbolic.dims import Dim, total
from liverange.ir.tensors import Role, Space, Tensor, TensorType, Undetermined


class Lifetimes:
    """The buffers of a graph under a target and in one order, with symbolic sizes.

    `trace` is of the whole model. All else is of the graph as it is, which may be folded.
    """

    def __init__(self, storage: Storage, steps: Sequence[Node] | None = None) -> None:
        self.storage = storage
        self.steps = tuple(storage.nodes if steps is None else steps)
        """The graph's own nodes, in the order that they run."""
        self.all_steps = self.steps
        """With the nodes of their bodies. The steps of a buffer count these."""
        self.position: Sequence[int] = range(len(self.steps))
        """For each of `all_steps`, the index in `steps` of the node that it is or lies within."""
        self.buffers: list[Buffer] = []
        self.buffer_of: dict[Tensor, Buffer] = {}
        """For every tensor of the run: weights, inputs, then the others as they are made."""
        self.bodies: dict[Node, list[Lifetimes]] = {}
        self._last_use = self._find_last_uses()
        self._body_spans: dict[Tensor, tuple[int, int]] = {}
        self._place_all()
        if self.bodies:
            self._inline_bodies()

    @property
    def end(self) -> int:
        return max(len(self.all_steps) - 1, 0)

    @property
    def graph(self) -> Graph:
        return self.storage.graph

    @cached_property
    def trace(self) -> Trace:
        """What happens on the device. Raises `UnequalLayers` if a folded graph cannot tell."""
        return self.everywhere.within(Space.DEVICE)

    @cached_property
    def host_trace(self) -> Trace:
        return self.everywhere.within(Space.HOST)

    @cached_property
    def everywhere(self) -> Trace:
        """The device's buffers and the host's."""
        return unfolded_trace(Trace(self.all_steps, self.buffers), self.graph.blocks)

    @cached_property
    def unfolded(self) -> "Lifetimes":
        """The same with every tensor of the model."""
        whole = self.graph.unfolded
        return Lifetimes(Storage(whole(), self.storage.target)) if whole else self

    def span(self, tensor: Tensor) -> tuple[int, int]:
        """The first and last step of a tensor itself. Its buffer may live longer."""
        if tensor in self._body_spans:
            return self._body_spans[tensor]
        first = self._first_step.get(tensor)
        if first is None and self.buffer_of[tensor].resident:
            return 0, self.end
        return first or 0, self._last_use.get(tensor, first or 0)

    def role(self, tensor: Tensor) -> Role:
        return Role.WEIGHT if tensor in self.storage.constants else self.graph.role(tensor)

    def is_in_body(self, tensor: Tensor) -> bool:
        return tensor in self._body_spans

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
        """A buffer for each allocation that a kernel holds during one step."""
        if node.bodies:
            # A body's inputs belong to the graph around it, so no result may take their place.
            target = replace(self.storage.target, holds_inputs=True)
            self.bodies[node] = [Lifetimes(Storage(body, target)) for body in node.bodies]
        try:
            sizes = [size for size in self.storage.target.scratch(node) if size != 0]
        except Undetermined:  # A rank is not known, which makes the plan a lower bound already.
            return []
        return [_scratch(node, f"{i or ''}", size, step, step) for i, size in enumerate(sizes)]

    def _inline_bodies(self) -> None:
        """Number the steps again with those of the bodies among them, and adopt their buffers."""
        runs = [
            [*(inner for body in self.bodies.get(node, ()) for inner in body.all_steps), node]
            for node in self.steps
        ]
        self.all_steps = tuple(node for run in runs for node in run)
        self.position = [index for index, run in enumerate(runs) for _ in run]
        starts = [0, *accumulate(map(len, runs))]
        for buffer in self.buffers:
            buffer.first, buffer.last = starts[buffer.first], starts[buffer.last + 1] - 1
        self._first_step = {tensor: starts[step] for tensor, step in self._first_step.items()}
        self._last_use = {tensor: starts[step + 1] - 1 for tensor, step in self._last_use.items()}
        for node, start in zip(self.steps, starts):
            if node in self.bodies:
                self._adopt_bodies(node, start)
        self.buffers.sort(key=lambda buffer: (not buffer.resident, buffer.first))

    def _adopt_bodies(self, node: Node, start: int) -> None:
        bodies, (*during, after) = self.bodies[node], node.op.body_scratch(node)
        trips = Counter(body.graph.name for body in bodies)
        for index, (body, held) in enumerate(zip(bodies, during)):
            name, end = body.graph.name, start + len(body.all_steps)
            stem = f"{name}@{index}" if trips[name] > 1 else name
            for old, new in self._copies(node, index, start).items():
                self._adopt_tensors(body, old, new, name if old.resident else stem, start)
            if held != 0 and end > start:
                self.buffers.append(_scratch(node, f"@{index}", held, start, end - 1, True))
            start = end
        if after != 0:
            self.buffers.append(_scratch(node, "@end", after, start, start, True))

    def _copies(self, node: Node, index: int, start: int) -> dict[Buffer, Buffer]:
        """For the buffers of one body, ours. What it captures or returns has one already."""
        bodies, runs = self.bodies[node], node.op.runs_body(node, index)
        body = bodies[index]
        pairs = (node.op.returned(node, body.graph) | dict(body.graph.outer)).items()
        ours = {body.buffer_of[t]: self.buffer_of[at] for t, at in pairs if at in self.buffer_of}
        is_later_trip = any(each.graph.name == body.graph.name for each in bodies[:index])
        for old in body.buffers:
            if old in ours or old.role in (Role.INPUT, Role.KV_CACHE):
                continue
            if not old.resident:
                role = Role.INTERMEDIATE if old.role is Role.OUTPUT else old.role
                new = Buffer(old.size * runs, start + old.first, start + old.last, role, False, [])
            elif is_later_trip:  # The trips of a loop share the weights that they fold.
                continue
            else:
                new = Buffer(old.size, 0, self.end, old.role, True, [])
            ours[old], new.in_body = new, True
            self.buffers.append(new)
        return ours

    def _adopt_tensors(
        self, body: "Lifetimes", old: Buffer, new: Buffer, stem: str, start: int
    ) -> None:
        """Two bodies may use the same names, so each tensor gets that of its body before it."""
        for tensor in old.tensors:
            if tensor not in body.buffer_of:  # Scratch, which is named after its node.
                new.tensors.append(tensor)
            elif (role := body.role(tensor)) is not Role.INPUT:
                is_named = tensor in body._body_spans
                name = tensor.name if is_named else f"{stem}/{tensor.name.lstrip('/')}"
                role = role if role is Role.WEIGHT else Role.INTERMEDIATE
                copy, (first, last) = replace(tensor, name=name, role=role), body.span(tensor)
                span = (0, self.end) if role is Role.WEIGHT else (start + first, start + last)
                self._body_spans[copy] = span
                self.buffer_of[copy] = new
                new.tensors.append(copy)


def _scratch(
    node: Node, label: str, size: Dim, first: int, last: int, in_body: bool = False
) -> Buffer:
    kind = TensorType(dtypes.UINT8, (size,))
    tensor = Tensor(f"{node.name}:scratch{label}", kind, Role.SCRATCH, node.scope)
    return Buffer(size, first, last, Role.SCRATCH, False, [tensor], in_body=in_body)
