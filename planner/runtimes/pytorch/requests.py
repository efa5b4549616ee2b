"""From a trace to what a PyTorch job asks of its allocator, from loading through its steps.

A trace is of one run, with all that is resident there from the start, and of a pipeline it has one
micro-batch. A job has a history, and that decides the holes: weights arrive one by one, the
optimizer's state appears in the first step, and each micro-batch has tensors of its own.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from typing import NamedTuple

from liverange.analysis.target import Runtime
from liverange.analysis.trace import Buffer, Event, Trace
from liverange.analysis.usage import Usage
from liverange.ir import dtypes
from liverange.ir.blocks import Blocks
from liverange.ir.graph import Node
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Role
from liverange.runtimes.pytorch.allocator import EMPTY_CACHE, STEPS, Request, Requests
from liverange.runtimes.pytorch.caching import ROUNDING

# What PyTorch gives cuBLAS on each thread that multiplies. From the H100 on it is 32 MiB.
_CUBLAS_WORKSPACE = 8 * 2**20 + 128 * 2**10
_PRODUCTS = re.compile(r"Linear|MatMul|Gemm|Einsum|mm\b")
_PASSES = {"forward": "F", "recompute": "B", "backward": "B", "optimizer": "O"}
_UNSEEN = -4
"""The slot of a kernel's temporary that the trace does not have."""

Step = tuple[int, Dim, int]
"""A `Request` with a symbolic size."""


class Turn(NamedTuple):
    """One micro-batch's pass through one chunk of layers."""

    chunk: int
    microbatch: int
    is_backward: bool


@dataclass(frozen=True)
class Loop:
    """How a job goes through its trace. The default runs it as it is, again and again."""

    turns: tuple[Turn, ...] = ()
    """The passes of a training step, which the optimizer then follows."""
    adopts_gradients: bool = True
    """Whether the first micro-batch's gradients become the sums, as `.grad` does. If not, those
    lie in one buffer from the start."""
    shards: int = 1
    """Above 1, each block's weights arrive whole, and are then cut into so many shards."""
    grows_cache: bool = False
    """Whether the KV cache is made as it is written, and lasts for one run."""
    lingering: frozenset[str] = frozenset()
    """The tensors that the loop's `loss` keeps, until the next forward pass has made another."""


class Script:
    """A job's requests at any dimensions."""

    def __init__(self, trace: Trace, loop: Loop, blocks: Blocks, runtime: Runtime) -> None:
        self._trace, self._loop, self._blocks, self._runtime = trace, loop, blocks, runtime
        self._slots = {buffer: slot for slot, buffer in enumerate(trace.buffers)}
        self._spare = len(trace.buffers)
        self._late = self._made_late()
        self.setup = list(self._loading())
        self._kept: list[int] = []
        self.step = self._training_step() or self._plain_run()
        if self._kept:  # Steps then differ in their slots, so they are written out.
            self.setup += chain(self.step, *(self._training_step() for _ in range(STEPS - 1)))
            self.step = []
        self._sizes = {size for _, size, _ in (*self.setup, *self.step)}

    def at(self, usage: Usage) -> Requests:
        numbers = {size: usage.number(size) or 0 for size in self._sizes}

        def bound(steps: Iterable[Step]) -> list[Request]:
            return [(slot, numbers[size], stream) for slot, size, stream in steps]

        return Requests(bound(self.setup), bound(self.step))

    def _new_slot(self) -> int:
        self._spare += 1
        return self._spare

    def _made_late(self) -> list[Buffer]:
        """What the trace has as resident, but a job makes only when it first needs it."""
        roles = {Role.OPTIMIZER}
        roles |= {Role.GRADIENT} if self._loop.adopts_gradients else set()
        roles |= {Role.KV_CACHE} if self._loop.grows_cache else set()
        return [b for b in self._trace.buffers if b.resident and b.role in roles]

    def _loading(self) -> Iterator[Step]:
        late = set(self._late)
        early = [b for b in self._trace.buffers if b.resident and b not in late]
        weights = [buffer for buffer in early if buffer.role in (Role.WEIGHT, Role.KV_CACHE)]
        yield from self._sharding(weights) if self._loop.shards > 1 else map(self._make, weights)
        for role in (Role.GRADIENT, Role.INTERMEDIATE):  # A gradient buffer, and DDP's buckets.
            if sizes := [buffer.size for buffer in early if buffer.role is role]:
                yield self._new_slot(), sum(sizes), 0

    def _sharding(self, weights: Sequence[Buffer]) -> Iterator[Step]:
        """The blocks go first, and then the rest as one unit."""
        units: dict[str, list[Buffer]] = {}
        for buffer in weights:
            units.setdefault(self._blocks.of(buffer.scope), []).append(buffer)
        for name in sorted(units, key=lambda name: not name):
            wholes = [(self._new_slot(), b.size * self._loop.shards, 0) for b in units[name]]
            yield from (*wholes, *map(self._make, units[name]))
            yield from ((slot, 0, 0) for slot, _, _ in wholes)
        yield EMPTY_CACHE, 0, 0

    def _make(self, buffer: Buffer) -> Step:
        return self._slots[buffer], buffer.size, 0

    def _steps(self, events: Iterable[Event]) -> list[Step]:
        """With cuBLAS's workspace after the first product of each pass."""
        nodes, slots, steps = self._trace.steps, self._slots, list[Step]()
        workspaces = {"forward": -2, "": -2, "backward": -3, "recompute": -3}
        unseen = self._runtime.unseen_scratch
        for step, buffer, allocates in sorted(events, key=self._mask_first):
            node = nodes[step]
            steps.append((slots[buffer], buffer.size if allocates else 0, node.op.stream))
            if allocates and node.phase in workspaces and _PRODUCTS.search(node.op.name):
                steps.append((workspaces.pop(node.phase), _CUBLAS_WORKSPACE, 0))
            if allocates and node.phase == "backward" and (size := unseen(node)) != 0:
                steps += [(_UNSEEN, size, 0), (_UNSEEN, 0, 0)]
        return steps

    def _mask_first(self, event: Event) -> tuple[int, bool]:
        """Dropout allocates its mask before its result."""
        is_mask = event.allocates and event.buffer.tensors[0].dtype == dtypes.BOOL
        return event.step, not (is_mask and self._trace.steps[event.step].op.random)

    def _plain_run(self) -> list[Step]:
        events = [event for event in self._trace.events() if not event.buffer.resident]
        caches = [buffer for buffer in self._late if buffer.role is Role.KV_CACHE]
        writes = [i for i, node in enumerate(self._trace.steps) if caches and _writes_cache(node)]
        if len(writes) == len(caches):
            events += [Event(step, cache, True) for step, cache in zip(writes, caches)]
            events.sort(key=lambda event: (event.step, not event.allocates))
        others = self._late if len(writes) != len(caches) else set(self._late).difference(caches)
        first = [self._make(buffer) for buffer in self._late if buffer in others]
        return [*first, *self._steps(events), *self._decoding(caches)]

    def _decoding(self, caches: Sequence[Buffer]) -> Iterator[Step]:
        """Each is copied into one a little longer, which does not fit its hole. Then all go."""
        longer = [self._new_slot() for _ in caches]
        for cache, slot in zip(caches, longer):
            yield from ((slot, cache.size + ROUNDING, 0), (self._slots[cache], 0, 0))
        yield from ((slot, 0, 0) for slot in longer)

    def _training_step(self) -> list[Step]:
        """Empty if this is no training step, or its order mixes the passes."""
        nodes, turns = self._trace.steps, self._loop.turns
        runs = groupby(range(len(nodes)), lambda step: _PASSES.get(nodes[step].phase))
        spans = [(kind, list(steps)) for kind, steps in runs if kind]
        chunks = len({turn.chunk for turn in turns})
        if not turns or [kind for kind, _ in spans] != [*"FB" * chunks, "O"]:
            return []
        span_at = {step: index for index, (_, steps) in enumerate(spans) for step in steps}
        events: list[list[Event]] = [[] for _ in spans]
        for event in self._trace.events():
            buffer = event.buffer
            if buffer.role is Role.INPUT:  # A loop keeps its batch.
                events[0][:0] = [event] if event.allocates else []
            elif not buffer.resident and buffer.first in span_at:
                if not event.allocates and self._slots[buffer] in self._lingering:
                    continue
                events[span_at[event.step]].append(event)
        passes = list(map(self._steps, events))
        steps = list(self._microbatches(passes))
        state = [self._make(buffer) for buffer in self._late if buffer.role is Role.OPTIMIZER]
        return [*steps, *state, *passes[-1], *((slot, 0, 0) for slot in self._sums.values())]

    def _microbatches(self, passes: Sequence[list[Step]]) -> Iterator[Step]:
        """What a forward pass leaves for its backward pass gets new slots for each micro-batch."""
        own: dict[tuple[int, int], dict[int, int]] = {}
        started = set[int]()
        for chunk, microbatch, is_backward in self._loop.turns:
            forward, backward = passes[2 * chunk : 2 * chunk + 2]
            if not is_backward:
                saved = {slot for slot, size, _ in forward if size != 0}
                saved &= {slot for slot, size, _ in backward if size == 0}
                saved |= self._lingering
                own[chunk, microbatch] = {slot: self._new_slot() for slot in saved}
            slots, steps = own[chunk, microbatch], backward if is_backward else forward
            if is_backward and chunk not in started and self._sums:
                started.add(chunk)
                slots = slots | self._sums
                steps = [step for step in steps if step[1] != 0 or step[0] not in self._sums]
            yield from [(slots.get(slot, slot), size, stream) for slot, size, stream in steps]
            if not is_backward:
                yield from [(slot, 0, 0) for slot in self._kept]
                self._kept = [slots[slot] for slot in self._lingering]

    @cached_property
    def _lingering(self) -> set[int]:
        names = self._loop.lingering
        buffers = self._trace.buffers if names else ()
        return {self._slots[b] for b in buffers if any(t.name in names for t in b.tensors)}

    @cached_property
    def _sums(self) -> dict[int, int]:
        """For each gradient that is added to a sum, the slot where the first one stays as that."""
        if not any(buffer.role is Role.GRADIENT for buffer in self._late):
            return {}
        nodes, moving = self._trace.steps, (b for b in self._trace.buffers if not b.resident)
        added = (b for b in moving if _is_added_to_sum(b, nodes[b.last]))
        return {self._slots[buffer]: self._new_slot() for buffer in added}


def _writes_cache(node: Node) -> bool:
    return node.overwrites is not None and node.writes[0].role is Role.KV_CACHE


def _is_added_to_sum(buffer: Buffer, last: Node) -> bool:
    is_sum = last.overwrites is not None and last.reads[0].role is Role.GRADIENT
    return is_sum and last.reads[-1] in buffer.tensors
