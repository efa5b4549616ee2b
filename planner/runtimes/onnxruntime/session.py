"""What a process takes to make default ONNX Runtime sessions on the CPU, and to serve requests.

    reserved   the arenas' regions, which are address space
    touched    their pages that a request ever covers
    least      the higher of the peak of loading, and what loading leaves plus inputs and arenas

Each model has a session with an arena of its own, and they share the heap.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from liverange.analysis.liveness import Lifetimes
from liverange.analysis.notes import overrun_notes
from liverange.ir.graph import Graph
from liverange.jobs.job import Job
from liverange.jobs.runtime import Cure, Process
from liverange.runtimes.onnxruntime import loading
from liverange.runtimes.onnxruntime.allocators import runs
from liverange.runtimes.onnxruntime.allocators.bfc import BfcArena
from liverange.runtimes.onnxruntime.allocators.glibc import Heap
from liverange.runtimes.onnxruntime.graph import Optimised
from liverange.runtimes.onnxruntime.requests import Requests
from liverange.runtimes.onnxruntime.scratch import is_unbounded
from liverange.runtimes.onnxruntime.wide_blocks import with_wide_blocks
from liverange.support.notes import Note
from liverange.support.units import format_size

_MMAP_THRESHOLD = 65536
_ALLOWANCE_PERCENT = 3
"""Replays have been up to 2% low, or 5% with loops."""
_SUBGRAPH_PERCENT = 7
"""Loading copies subgraphs piece by piece, and the heap that this leaves is replayed less well."""


@dataclass(frozen=True)
class Settings:
    """Where a session departs from the defaults."""

    pattern: bool = True
    external: bool = False
    """Its weights have been moved to a file of their own."""
    mapped: bool = False
    """glibc maps each large block by itself, and so gives it back when it is freed."""
    arena: bool = True
    doubles: bool = True
    """Whether the arena's regions double in size, or are just as large as a request."""


_NO_PATTERN = "enable_mem_pattern = False"
_MAPPED = f"MALLOC_MMAP_THRESHOLD_={_MMAP_THRESHOLD} in the environment"
_NO_ARENA = f"enable_cpu_mem_arena, enable_mem_pattern and enable_mem_reuse off, {_MAPPED}"
_EXTERNAL = "the weights saved as external data"
_CURES = {
    _NO_PATTERN: Settings(pattern=False),
    _MAPPED: Settings(mapped=True),
    _EXTERNAL: Settings(external=True),
    f"{_NO_PATTERN} and {_MAPPED}": Settings(pattern=False, mapped=True),
    f"{_NO_ARENA},": Settings(pattern=False, mapped=True, arena=False),
    f"{_NO_ARENA}, and {_EXTERNAL},": Settings(False, external=True, mapped=True, arena=False),
}
"""What costs least in speed and work comes first."""

_heaps: WeakKeyDictionary[Lifetimes, dict[object, list[Heap]]] = WeakKeyDictionary()


class Region(NamedTuple):
    size: int
    touched: int


class Sessions(Process):
    """What the providers share."""

    reserved_adds = "reuse and doubling"

    def __init__(self, job: Job, settings: Settings = Settings()) -> None:
        super().__init__(job)
        self.settings = settings
        self.models = [Requests(usage.unfolded, job.sizes != "fixed") for usage in job.usages]

    @property
    def workload(self) -> str:
        words = ["varying sizes" if any(model.vary for model in self.models) else "one size"]
        if any(model.cache for model in self.models):
            words.append("a cache that is fed back")
        if self.job.concurrency > 1:
            words.append(f"{self.job.concurrency:,} runs at once")
        if len(self.models) > 1:
            words.append(f"{len(self.models)} models")
        return f"with {', '.join(words)}"

    def refusals(self) -> Iterator[Note]:
        return (note for model in self.models for note in overrun_notes(model.usage.binding))

    def doubts(self) -> Iterator[Note]:
        steps = (node for model in self.models for node in model.usage.trace.steps)
        for node in islice(filter(is_unbounded, steps), 1):
            yield Note(
                "unknown-scratch",
                f"what the kernel of node {node.name!r} ({node.op.name}) holds while it runs is "
                "not known. Register a rule with its `scratch`, or measure the process.",
            )


class CpuSessions(Sessions):
    allowance_is = "the heap's layout and threads, which vary from run to run"

    @property
    def reserved(self) -> int:
        return sum(region.size for region in self._own.regions)

    @property
    def touched(self) -> int:
        return sum(region.touched for region in self._own.regions)

    @cached_property
    def least(self) -> int:
        return max(self.job.peak or 0, self._own.peak, self._wide.peak)

    @property
    def allowance(self) -> int:
        """The heap's holes get none: the replay of loading already takes the worst case of them."""
        if any(node.bodies for model in self.models for node in model.graph.nodes):
            return self.least * _SUBGRAPH_PERCENT // 100
        weights = sum((m.usage.peak or 0) - (m.usage.activation_peak or 0) for m in self.models)
        touched = max(self.touched, sum(region.touched for region in self._wide.regions))
        return min(self.least, weights + touched) * _ALLOWANCE_PERCENT // 100

    @property
    def loading_peak(self) -> int:
        return max(heap.peak for heap in (*self._own.loaded, *self._wide.loaded))

    @property
    def failure(self) -> str:
        if self.loading_peak >= self.least:
            return "loading the model holds its weights more than once"
        return "a session also has its arena, and the holes that loading leaves"

    def cures(self) -> Iterator[Cure]:
        return (Cure(words, CpuSessions(self.job, each)) for words, each in _CURES.items())

    def notes(self) -> Iterator[Note]:
        if self._wide.peak > self._own.peak * (1 + _ALLOWANCE_PERCENT / 100):
            yield Note(
                "wide-blocks",
                "the tensors are those of a processor with AVX2. AVX-512 pads channels to 16 and "
                f"needs {format_size(self._wide.peak - self._own.peak)} more, which Required has.",
            )

    @cached_property
    def _own(self) -> "_Replay":
        return _Replay(self.models, self.settings, self.job.concurrency)

    @cached_property
    def _wide(self) -> "_Replay":
        """The same on a processor with wider vectors, where that changes a graph."""
        usages = [with_wide_blocks(model.usage) for model in self.models]
        if usages == [model.usage for model in self.models]:
            return self._own
        models = [Requests(usage, self.job.sizes != "fixed") for usage in usages]
        return _Replay(models, self.settings, self.job.concurrency)


class _Replay:
    """One process on one kind of processor."""

    def __init__(self, models: Sequence[Requests], settings: Settings, concurrency: int) -> None:
        self.models, self.settings, self.concurrency = models, settings, concurrency

    @cached_property
    def peak(self) -> int:
        return max(map(self._peak_after, self.loaded))

    @cached_property
    def regions(self) -> list[Region]:
        """How runs at the same time interleave is not known, so none shares another's pages."""
        regions = [region for model in self.models for region in self._regions(model)]
        return [Region(*(self.concurrency * each for each in region)) for region in regions]

    def _regions(self, model: Requests) -> list[Region]:
        arenas = []
        for history in model.histories(model.largest):
            arena = runs.replay(history, BfcArena(_kept(model.graph)), self.settings.pattern)
            regions = list(map(Region, arena.sizes, arena.touched))
            if model.vary:  # Sooner or later, requests of some size fill the smaller regions.
                regions.sort(key=lambda region: (region.size, -region.touched))
                regions[:-1] = [Region(size, size) for size, _ in regions[:-1]]
            arenas.append(regions)
        return max(arenas, key=lambda regions: sum(region.touched for region in regions))

    @cached_property
    def loaded(self) -> list[Heap]:
        """The heap after each way in which the weights may be stored."""
        first, *others = (model.usage.lifetimes for model in self.models)
        heaps = _heaps.setdefault(first, {})
        key = (replace(self.settings, pattern=True, arena=True), *others)
        if key not in heaps:
            ways = [loading.ways_stored(m.graph, self.settings.external) for m in self.models]
            choices = [[each[0] for each in ways], [each[-1] for each in ways]]
            heaps[key] = list(map(self._load, choices[: max(map(len, ways))]))
        return heaps[key]

    def _load(self, external: Sequence[set[str]]) -> Heap:
        heap = Heap(_MMAP_THRESHOLD if self.settings.mapped else None)
        for model, names in zip(self.models, external):
            if isinstance(model.graph, Optimised):
                loading.load(model.graph, names, heap)
            else:  # It is no ONNX model, so it has no file to load.
                resident = (buffer for buffer in model.usage.trace.buffers if buffer.resident)
                heap.map(0, model.usage.bytes_of(resident) or 0)
        return heap

    def _peak_after(self, loaded: Heap) -> int:
        heap = deepcopy(loaded)
        for model in self.models:
            if self.settings.arena:
                heap.map(0, self.concurrency * (sum(model.inputs) + model.heap_scratch))
            else:
                tensors = self.concurrency * (model.usage.activation_peak or 0)
                heap.map(0, tensors + sum(_kept(model.graph)))
        for size, touched in self.regions if self.settings.arena else ():
            heap.allocate(size, touched, loading.ALIGNMENT)
            heap.allocate(BfcArena.bookkeeping(size))
        return heap.peak


def _kept(graph: Graph) -> Sequence[int]:
    return graph.in_arena if isinstance(graph, Optimised) else ()
