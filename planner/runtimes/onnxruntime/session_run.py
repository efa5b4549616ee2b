"""A trace as the requests that one run of an ONNX Runtime session makes.

The trace says when each buffer lives. The runtime's reuse plan then joins buffers into fewer and
longer requests, and each kernel's scratch falls before or after its outputs.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from liverange.analysis.liveness import Lifetimes
from liverange.analysis.trace import Buffer
from liverange.ir.graph import Node
from liverange.ir.ops.control.bodies import truth
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Role, Tensor
from liverange.runtimes.onnxruntime import known_shapes, scratch
from liverange.runtimes.onnxruntime.allocators.reuse import NodeUse, Output, plan_reuse
from liverange.runtimes.onnxruntime.allocators.runs import Call, Request, Run
from liverange.runtimes.onnxruntime.graph import Optimised
from liverange.runtimes.onnxruntime.reuse import overwritable

_TRIPS = 2
"""A loop's second trip is the first with a memory pattern, and later ones are like it."""

Number = Callable[[Dim], int]


class Allocation(NamedTuple):
    """What one request holds: buffers that follow each other."""

    sharing: list[Buffer]
    last: int | None
    """The step after which it is freed, or None if it lasts as long as the run."""


class SessionRun:
    """All that does not depend on the dimensions."""

    def __init__(self, lifetimes: Lifetimes, is_branch: bool = False) -> None:
        self.lifetimes, self.is_branch = lifetimes, is_branch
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
            node: [SessionRun(body, node.op.returns_body_outputs) for body in bodies]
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
        """Memory is freed by its last reader, so what nothing reads stays."""
        ends = [b.last for b in sharing if b in self._read and b not in self._outputs]
        return self.lifetimes.position[max(ends)] if ends else None

    def requests(self, number: Number) -> Run:
        run: list[Request | Call] = []
        slots, frees = count(), [list[Request]() for _ in self._made]
        for step, node in enumerate(self.lifetimes.steps):
            held = [Request(next(slots), size) for size in self._held(step, node, number) if size]
            outputs = []
            for buffer in self._made[step]:
                is_output, memory = buffer in self._outputs, self.allocations.get(buffer)
                size = max(number(each.size) for each in memory.sharing) if memory else 0
                if memory and size and not (is_output and self.is_branch):
                    in_pattern = not is_output and buffer.tensors[0].type.members is None
                    outputs.append(Request(next(slots), size, in_pattern))
                    if memory.last is not None:
                        frees[memory.last].append(Request(outputs[-1].slot, 0))
            work: list[Request | Call] = [*held, *self._calls(node, number)]
            is_early = scratch.precedes_outputs(node)
            run += [*work, *outputs] if is_early else [*outputs, *work]
            run += [*(Request(request.slot, 0) for request in held), *frees[step]]
        return run

    def _held(self, step: int, node: Node, number: Number) -> list[int]:
        """A loop collects its results trip by trip, and copies them to its outputs in the end."""
        if node.bodies:
            return [number(b.size) for b in self._made[step] if not node.op.returns_body_outputs]
        return [number(b.size) for b in self._scratch[step] if scratch.is_in_arena(node)]

    def outside_arena(self, number: Number) -> int:
        """The most scratch that a kernel takes from the heap."""
        steps = zip(self.lifetimes.steps, self._scratch)
        own = (sum(number(b.size) for b in held) for n, held in steps if not scratch.is_in_arena(n))
        inner = (body.outside_arena(number) for bodies in self.bodies.values() for body in bodies)
        return max((0, *own, *inner))

    def _calls(self, node: Node, number: Number) -> Iterator[Call]:
        """Data may choose either branch, so both run unless the dimensions decide."""
        bodies = self.bodies.get(node, [])
        if not node.op.returns_body_outputs:
            return (Call(body.requests(number), _TRIPS) for body in bodies)
        if len(bodies) == 2 and (condition := truth(node.reads[0].type)) is not None:
            bodies = [bodies[0 if number(condition) else 1]]
        return (Call(body.requests(number), 1) for body in bodies)
