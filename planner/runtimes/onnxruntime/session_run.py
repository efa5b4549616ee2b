"""A trace as the requests that one run of an ONNX Runtime session makes.

The trace says when each buffer lives. The runtime's reuse plan then joins buffers into fewer and
longer requests, and each kernel's scratch falls before or after its outputs.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from itertools import count, zip_longest
from typing import NamedTuple

from liverange.analysis.liveness import Lifetimes
from liverange.analysis.trace import Buffer
from liverange.ir.graph import Node
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Role, Tensor
from liverange.runtimes.onnxruntime import known_shapes, scratch
from liverange.runtimes.onnxruntime.allocators.reuse import NodeUse, Output, plan_reuse
from liverange.runtimes.onnxruntime.allocators.runs import Call, Request, Run
from liverange.runtimes.onnxruntime.graph import Optimised
from liverange.runtimes.onnxruntime.reuse import overwritable

_TRIPS = 2
"""A loop's second trip is the first with a memory pattern, and later ones are like it."""
_MOST_TRIPS = 16
"""Of a loop that appends to a sequence, only so many trips are replayed."""

Number = Callable[[Dim], int]


class Allocation(NamedTuple):
    """What one request holds: buffers that follow each other."""

    sharing: list[Buffer]
    last: int | None
    """The step after which it is freed, or None if it lasts as long as the run."""


class SessionRun:
    """All that does not depend on the dimensions."""

    def __init__(self, lifetimes: Lifetimes, returned: Iterable[Tensor] = ()) -> None:
        """`returned` has the outputs of a body that its node allocates."""
        self.lifetimes = lifetimes
        self._returned = {lifetimes.buffer_of[tensor] for tensor in returned}
        self._collected = {
            lifetimes.buffer_of[sequence]
            for node in lifetimes.bodies
            for body in node.bodies
            for sequence in node.op.returned(node, body).values()
            if not node.op.returns_body_outputs
        }
        """The sequences that loops append to."""
        graph, steps = lifetimes.graph, lifetimes.steps
        self._known = graph.known.get if isinstance(graph, Optimised) else known_shapes.as_written
        given = {lifetimes.buffer_of[tensor] for tensor in graph.inputs}
        self._outputs = {lifetimes.buffer_of[tensor] for tensor in graph.outputs}
        self._read = {lifetimes.buffer_of[tensor] for node in steps for tensor in node.reads}
        self._scratch: list[list[Buffer]] = [[] for _ in steps]
        self._made: list[list[Buffer]] = [[] for _ in steps]
        for buffer in lifetimes.buffers:
            if not (buffer.resident or buffer.in_body or buffer in given):
                by_step = self._scratch if buffer.role is Role.SCRATCH else self._made
                by_step[lifetimes.position[buffer.first]].append(buffer)
        self.allocations = self._plan_reuse()
        self.bodies = {
            node: [SessionRun(body, node.op.returned(node, body.graph)) for body in bodies]
            for node, bodies in lifetimes.bodies.items()
        }

    def _plan_reuse(self) -> dict[Buffer, Allocation]:
        """Each allocation under its first buffer."""
        buffers = [buffer for made in self._made for buffer in made]
        number = {buffer: index for index, buffer in enumerate(buffers)}
        kinds: dict[object, int] = {}
        uses = []
        for step, node in enumerate(self.lifetimes.steps):
            used = [self.lifetimes.buffer_of.get(tensor) for tensor in (*node.reads, *node.writes)]
            dying = [b for b in used if b in number and self._dies_at(b, step)]
            made = []
            for buffer in self._made[step]:
                is_own, kind = buffer in self._outputs, self._kind(buffer.tensors[0])
                old = None if is_own or kind is None else self._overwritten(node, buffer, dying)
                is_shared = kind is not None and kind[1] != ()  # A scalar never moves in.
                index = kinds.setdefault(kind, len(kinds)) if is_shared else None
                shares = buffer in self._read and not is_own
                made.append(Output(number[buffer], index, number[old] if old else None, shares))
            uses.append(
                NodeUse(made, [number[buffer] for buffer in dict.fromkeys(dying[::-1])][::-1])
            )
        sharing: dict[Buffer, list[Buffer]] = {}
        for index, first in plan_reuse(uses).items():
            sharing.setdefault(buffers[first], []).append(buffers[index])
        return {first: Allocation(each, self._end(each)) for first, each in sharing.items()}

    def _dies_at(self, buffer: Buffer, step: int) -> bool:
        return self.lifetimes.position[buffer.last] == step and buffer not in self._outputs

    def _kind(self, tensor: Tensor) -> tuple[int, known_shapes.Known] | None:
        shape, bits = self._known(tensor), tensor.dtype.bits
        is_known = bits and tensor.type.members is None and known_shapes.is_whole(shape)
        return (max(bits, 8), shape) if is_known else None

    def _overwritten(self, node: Node, buffer: Buffer, dying: list[Buffer]) -> Buffer | None:
        source, result = overwritable(node), buffer.tensors[0]
        if (
            source is None
            or result is not node.outputs[0]
            or self._kind(source) != self._kind(result)
        ):
            return None
        old = self.lifetimes.buffer_of[source]
        return old if dying.count(old) == 1 else None

    def _end(self, sharing: list[Buffer]) -> int | None:
        """Memory is freed by its last consumer, so what nothing reads stays."""
        ends = [b.last for b in sharing if b in self._read and b not in self._outputs]
        return self.lifetimes.position[max(ends)] if ends else None

    def requests(self, number: Number, fed_back: Container[Tensor] = ()) -> Run:
        """`fed_back` has the outputs that the caller passes to the next run."""
        run: list[Request | Call] = []
        slots, frees = count(), [list[Request]() for _ in self._made]
        for step, node in enumerate(self.lifetimes.steps):
            held = [Request(next(slots), size) for size in self._held(step, node, number) if size]
            outputs, members = [], list[list[Request]]()
            for buffer in self._made[step]:
                allocation, slot = self.allocations.get(buffer), next(slots)
                if allocation is None or buffer in self._returned:
                    continue
                size = max(number(each.size) for each in allocation.sharing)
                if buffer in self._collected:
                    members.append(_members(slot, buffer.tensors[0], number))
                elif size:
                    is_tensor = buffer.tensors[0].type.members is None
                    in_pattern = is_tensor and buffer not in self._outputs
                    is_fed_back = any(tensor in fed_back for tensor in buffer.tensors)
                    outputs.append(Request(slot, size, in_pattern, is_fed_back))
                if allocation.last is not None:
                    frees[allocation.last].append(Request(slot, 0))
            work: list[Request | Call] = [*held, *self._calls(node, number, members)]
            is_early = scratch.precedes_outputs(node)
            run += [*work, *outputs] if is_early else [*outputs, *work]
            run += [*(Request(request.slot, 0) for request in held), *frees[step]]
        return run

    def _held(self, step: int, node: Node, number: Number) -> list[int]:
        """A loop collects its tensors trip by trip, and copies them to its outputs in the end."""
        if not node.bodies:
            return [number(b.size) for b in self._scratch[step] if scratch.is_in_arena(node)]
        copied = () if node.op.returns_body_outputs else self._made[step]
        sizes = [number(buffer.size) for buffer in copied if buffer not in self._collected]
        return [*sizes, max(map(number, node.op.body_scratch(node)))]

    def outside_arena(self, number: Number) -> int:
        """The most scratch that a kernel takes from the heap."""
        steps = zip(self.lifetimes.steps, self._scratch)
        own = (sum(number(b.size) for b in held) for n, held in steps if not scratch.is_in_arena(n))
        inner = (body.outside_arena(number) for bodies in self.bodies.values() for body in bodies)
        return max((0, *own, *inner))

    def _calls(self, node: Node, number: Number, members: list[list[Request]]) -> Iterator[Call]:
        """Data may choose either branch, so both run unless the dimensions decide."""
        bodies = self.bodies.get(node, [])
        taken = (
            body for index, body in enumerate(bodies) if number(node.op.runs_body(node, index))
        )
        runs = [body.requests(number) for body in taken]
        if node.op.returns_body_outputs:
            yield from map(Call, runs)
            return
        # A graph with a sequence among its inputs gets no memory pattern.
        has_pattern = all(t.type.members is None for body in node.bodies for t in body.inputs)
        trips = [run for run in runs for _ in range(_TRIPS if has_pattern else 1)]
        appended = [list(filter(None, row)) for row in zip_longest(*members)]
        trips += trips[-1:] * (len(appended) - len(trips))
        for run, appends in zip_longest(trips, appended, fillvalue=()):
            yield Call(run, has_pattern, appends)


def _members(slot: int, sequence: Tensor, number: Number) -> list[Request]:
    """A request for each tensor of a sequence, or for each few of a long one."""
    runs = [(number(kind.nbytes or 0), number(n)) for kind, n in sequence.type.members or ()]
    together = -(-sum(n for _, n in runs) // _MOST_TRIPS) or 1
    sizes = (size * min(together, n - at) for size, n in runs for at in range(0, n, together))
    return [Request(slot, size) for size in sizes if size]
