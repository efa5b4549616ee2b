"""From a job to what it asks of PyTorch's allocator, from loading through each of its runs.

A trace has all that is resident there from the start, and one micro-batch. A job has a history, and
that decides the fragmentation: weights arrive one by one, the optimizer's state appears in the
first step, and each micro-batch has activations of its own.
"""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from weakref import WeakKeyDictionary

from liverange.analysis.liveness import Lifetimes
from liverange.analysis.trace import Buffer
from liverange.ir import dtypes
from liverange.ir.graph import Node
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Role
from liverange.jobs.job import Job, Run, resident_name, steps_by_pass
from liverange.runtimes.pytorch.replay import EMPTY_CACHE, ROUNDING, Request
from liverange.support.garbage import collector_paused

_CUBLAS_WORKSPACE = 1
"""Its index among a template's sizes. PyTorch gives one to each thread that multiplies."""
_PRODUCTS = re.compile(r"Linear|MatMul|Gemm|Einsum|mm\b")
_THREADS = {"": "main", "forward": "main", "backward": "autograd", "recompute": "autograd"}

_templates: WeakKeyDictionary[Lifetimes, dict[Hashable, "_Template"]] = WeakKeyDictionary()


@collector_paused()
def requests_of(job: Job, cublas_workspace: int) -> list[Sequence[Request]]:
    """Those of loading, and then of each run. Runs that ask for the same share one list."""
    loading: list[Request] = [(object(), size, 0) for size in job.held if size]
    runs: list[Sequence[Request]] = []
    loaded: set[Hashable] = set()
    known: dict[tuple[Run, bool], list[Request]] = {}
    is_odd = False
    for run in job.runs:
        template = _template(job, run)
        if (run, is_odd) not in known:
            loading += template.bound(template.loading(loaded), run, cublas_workspace)
            known[run, is_odd] = template.bound(template.requests(is_odd), run, cublas_workspace)
        runs.append(known[run, is_odd])
        is_odd ^= template.swaps_losses
    return [loading, *runs]


def _template(job: Job, run: Run) -> "_Template":
    own = _templates.setdefault(run.usage.lifetimes, {})
    style = job.lazy_gradients, job.loading_shards, job.loading, job.borrows_weights
    key = run.passes, run.kept_by_loss, run.grows_cache, style
    if key not in own:
        own[key] = _Template(job, run)
    return own[key]


class _Template:
    """A run's requests at any dimensions. In the place of its bytes, each has an index of `sizes`.

    A resident buffer's slot is its name, which other runs share. Any other buffer is its own slot.
    """

    def __init__(self, job: Job, run: Run) -> None:
        self._trace, self._blocks = run.usage.trace, run.usage.lifetimes.graph.blocks
        self._passes, self._shards, self._loading = run.passes, job.loading_shards, job.loading
        self._sizes: dict[Dim, int] = {0: 0, -1: _CUBLAS_WORKSPACE}
        self._requests: dict[bool, list[Request]] = {}
        lazy = {Role.OPTIMIZER: True, Role.GRADIENT: job.lazy_gradients}
        lazy[Role.KV_CACHE] = run.grows_cache
        resident = [buffer for buffer in self._trace.buffers if buffer.resident]
        if job.borrows_weights:
            resident = [buffer for buffer in resident if buffer.role is not Role.WEIGHT]
        self._names = {buffer: resident_name(buffer) for buffer in resident}
        self._loaded = [buffer for buffer in resident if not lazy.get(buffer.role)]
        self._lazy = [buffer for buffer in resident if lazy.get(buffer.role)]
        """What the trace has as resident, but a job makes only when it first needs it."""
        names = run.kept_by_loss if run.passes else frozenset()
        buffers = self._trace.buffers if names else ()
        self._kept_by_loss = [b for b in buffers if any(t.name in names for t in b.tensors)]
        forwards = sum(not each.is_backward for each in run.passes)
        self.swaps_losses = bool(self._kept_by_loss) and forwards % 2 == 1
        """Two losses are alive for a while, so forward passes use two sets of slots in turn."""

    def bound(self, requests: Iterable[Request], run: Run, workspace: int) -> list[Request]:
        requests = list(requests)
        numbers = [run.usage.number(size) or 0 for size in self._sizes]
        numbers[_CUBLAS_WORKSPACE] = workspace
        return [(slot, numbers[size], stream) for slot, size, stream in requests]

    def _index(self, size: Dim) -> int:
        return self._sizes.setdefault(size, len(self._sizes))

    def _make(self, buffer: Buffer, stream: int = 0) -> Request:
        return self._names[buffer], self._index(buffer.size), stream

    def loading(self, loaded: set[Hashable]) -> Iterator[Request]:
        """Of what is not yet among the `loaded` slots, to which it adds."""
        named = [(self._names[buffer], buffer) for buffer in self._loaded]
        new = [buffer for name, buffer in named if name not in loaded]
        loaded.update(name for name, _ in named)
        weights = [buffer for buffer in new if buffer.role in (Role.WEIGHT, Role.KV_CACHE)]
        is_sharded = weights and self._shards > 1
        yield from self._sharding(weights) if is_sharded else self._whole(weights)
        if weights and self._loading in ("flattened", "cloned"):
            yield from self._flat_state()
        for role in (Role.GRADIENT, Role.INTERMEDIATE):  # A gradient buffer, and DDP's buckets.
            if sizes := [buffer.size for buffer in new if buffer.role is role]:
                yield object(), self._index(sum(sizes)), 0

    def _whole(self, weights: Sequence[Buffer]) -> Iterator[Request]:
        """ZeRO flattens on the host where the device has no room for a second copy."""
        block, total = object(), self._index(sum(buffer.size for buffer in weights))
        if self._loading == "reserved":
            yield from ((block, total, 0), (block, 0, 0))
        yield from map(self._make, weights)
        freed = [(resident_name(buffer), 0, 0) for buffer in weights]
        if self._loading == "flattened":
            yield from (*freed, (block, total, 0))
        elif self._loading == "cloned":
            clones = [(object(), self._index(buffer.size), 0) for buffer in weights]
            yield from (*clones, (block, total, 0), *((c, 0, 0) for c, _, _ in clones), *freed)

    def _flat_state(self) -> Iterator[Request]:
        """It casts a 16-bit clone to the master copy, and starts on a gradient of zeros."""
        state = [buffer for buffer in self._lazy if buffer.role is Role.OPTIMIZER]
        if state:
            clone, zeros = object(), object()
            yield from ((clone, self._index(state[0].size // 2), 0), self._make(state[0]))
            yield from ((clone, 0, 0), (zeros, self._index(state[0].size), 0))
            yield from (*map(self._make, state), (zeros, 0, 0))

    def _sharding(self, weights: Sequence[Buffer]) -> Iterator[Request]:
        """FSDP shards the blocks one by one, and then the rest as one unit."""
        units: dict[str, list[Buffer]] = {}
        for buffer in weights:
            units.setdefault(self._blocks.of(buffer.scope), []).append(buffer)
        for name in sorted(units, key=lambda name: not name):
            wholes = [(object(), self._index(b.size * self._shards), 0) for b in units[name]]
            yield from (*wholes, *map(self._make, units[name]))
            yield from ((slot, 0, 0) for slot, _, _ in wholes)
        yield EMPTY_CACHE, 0, 0

    def requests(self, is_odd: bool) -> list[Request]:
        is_odd = is_odd and bool(self._kept_by_loss)
        if is_odd not in self._requests:
            self._requests[is_odd] = self._training_step(is_odd) if self._passes else self._run()
        return self._requests[is_odd]

    def _by_step(self, buffers: Iterable[Buffer]) -> tuple[list[list[Buffer]], list[list[Buffer]]]:
        """Those that each step allocates, and those that it then frees."""
        made: list[list[Buffer]] = [[] for _ in range(self._trace.end + 1)]
        freed: list[list[Buffer]] = [[] for _ in made]
        for buffer in buffers:
            made[buffer.first].append(buffer)
            freed[buffer.last].append(buffer)
        return made, freed

    def _steps(
        self, steps: Iterable[int], made: Sequence[list[Buffer]], freed: Sequence[list[Buffer]]
    ) -> list[Request]:
        """With cuBLAS's workspace after each thread's first matrix product."""
        nodes, sizes, threads = self._trace.steps, self._sizes, dict(_THREADS)
        requests: list[Request] = []
        for step in steps:
            node, buffers, start = nodes[step], made[step], len(requests)
            op = node.op
            if op.random:  # Dropout allocates its mask before its result.
                buffers = sorted(buffers, key=lambda b: b.tensors[0].dtype != dtypes.BOOL)
            for buffer in buffers:
                slot = self._names[buffer] if buffer.resident else buffer
                requests.append(
                    (slot, sizes.get(buffer.size) or self._index(buffer.size), op.stream)
                )
            if node.phase in threads and buffers and _multiplies(op.name):
                workspace = f"cublas:{threads.pop(node.phase)}", _CUBLAS_WORKSPACE, 0
                requests.insert(start + 1, workspace)
            if not buffers and op.name == "EmptyCache":
                requests.append((EMPTY_CACHE, 0, 0))
            for buffer in freed[step]:
                requests.append((buffer, 0, 0))
        return requests

    def _run(self) -> list[Request]:
        """The trace from its start to its end, and for a growing cache one step of decoding."""
        nodes = self._trace.steps
        made, freed = self._by_step(b for b in self._trace.buffers if not b.resident)
        caches = [buffer for buffer in self._lazy if buffer.role is Role.KV_CACHE]
        writes = [step for step, node in enumerate(nodes) if caches and _writes_cache(node)]
        when_written = dict(zip(caches, writes)) if len(writes) == len(caches) else {}
        for cache, step in when_written.items():
            made[step].append(cache)
        first = [self._make(buffer) for buffer in self._lazy if buffer not in when_written]
        return [*first, *self._steps(range(len(nodes)), made, freed), *self._decoding(caches)]

    def _decoding(self, caches: Sequence[Buffer]) -> Iterator[Request]:
        """Each step reallocates the KV cache, and the larger block cannot reuse the freed one."""
        for cache in caches:
            yield cache, self._index(cache.size + ROUNDING), 0
            yield self._names[cache], 0, 0
        yield from ((cache, 0, 0) for cache in caches)

    @cached_property
    def _by_pass(self) -> list[list[Request]]:
        """Each chunk's forward and backward pass in turn, and then the optimizer's step."""
        passes = steps_by_pass(self._trace, len({each.chunk for each in self._passes}))
        assert passes, "a run has a schedule only if its order keeps the passes apart"
        within, given = set().union(*passes), Role.INPUT
        moving = [b for b in self._trace.buffers if not b.resident]
        made, freed = self._by_step(b for b in moving if b.first in within and b.role is not given)
        made[passes[0][0]][:0] = [b for b in reversed(moving) if b.role is given]  # Never freed.
        for buffer in self._kept_by_loss:
            freed[buffer.last] = [other for other in freed[buffer.last] if other is not buffer]
        return [self._steps(steps, made, freed) for steps in passes]

    def _training_step(self, is_odd: bool) -> list[Request]:
        state = [self._make(buffer) for buffer in self._lazy if buffer.role is Role.OPTIMIZER]
        zero_grad = [(slot, 0, 0) for slot in self._gradient_sums.values()]
        return [*self._microbatches(is_odd), *state, *self._by_pass[-1], *zero_grad]

    def _microbatches(self, is_odd: bool) -> list[Request]:
        """What a forward pass saves for its backward pass gets new slots for each micro-batch."""
        requests: list[Request] = []
        own: dict[tuple[int, int], dict[Hashable, Hashable]] = {}
        started, sums = set[int](), self._gradient_sums
        for chunk, microbatch, is_backward in self._passes:
            forward, backward = self._by_pass[2 * chunk : 2 * chunk + 2]
            if not is_backward:
                slots = own[chunk, microbatch] = self._loss_slots(is_odd)
                if microbatch:
                    saved = {slot for slot, size, _ in forward if size}
                    saved &= {slot for slot, size, _ in backward if not size}
                    slots.update((slot, object()) for slot in saved)
                is_odd = not is_odd
                requests += _renamed(forward, slots)
                requests += [(slot, 0, 0) for slot in self._loss_slots(is_odd).values()]
            elif chunk in started or not sums:
                requests += _renamed(backward, own[chunk, microbatch])
            else:
                started.add(chunk)
                kept = [request for request in backward if request[1] or request[0] not in sums]
                requests += _renamed(kept, own[chunk, microbatch] | sums)
        return requests

    def _loss_slots(self, is_odd: bool) -> dict[Hashable, Hashable]:
        return {buffer: f"loss{is_odd:d}:{buffer.name}" for buffer in self._kept_by_loss}

    @cached_property
    def _gradient_sums(self) -> dict[Hashable, Hashable]:
        """For each gradient that is added to a sum, the slot where the first one stays as that."""
        if not any(buffer.role is Role.GRADIENT for buffer in self._lazy):
            return {}
        nodes, moving = self._trace.steps, (b for b in self._trace.buffers if not b.resident)
        return {b: object() for b in moving if _is_added_to_sum(b, nodes[b.last])}


def _renamed(requests: list[Request], slots: dict[Hashable, Hashable]) -> list[Request]:
    if not slots:
        return requests
    return [(slots.get(slot, slot), size, stream) for slot, size, stream in requests]


@lru_cache(maxsize=1024)
def _multiplies(op: str) -> bool:
    return bool(_PRODUCTS.search(op))


def _writes_cache(node: Node) -> bool:
    return node.overwrites is not None and node.writes[0].role is Role.KV_CACHE


def _is_added_to_sum(buffer: Buffer, last: Node) -> bool:
    is_sum = last.overwrites is not None and last.reads[0].role is Role.GRADIENT
    return is_sum and last.reads[-1] in buffer.tensors
