"""What a process takes to make a default ONNX Runtime session and run it three times.

    reserved   the arena's regions, which are address space
    touched    their pages that a request ever covers
    least      the higher of the peak of loading, and what loading leaves plus inputs and arena

Each run has the same shapes, and its outputs are dropped before the next.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

from liverange.analysis.liveness import Lifetimes
from liverange.ir.symbolic.dims import Dim
from liverange.jobs.job import Job
from liverange.jobs.runtime import Cure, Process
from liverange.runtimes.onnxruntime import loading
from liverange.runtimes.onnxruntime.allocators import runs
from liverange.runtimes.onnxruntime.allocators.bfc import BfcArena
from liverange.runtimes.onnxruntime.allocators.glibc import Heap
from liverange.runtimes.onnxruntime.graph import Optimised
from liverange.runtimes.onnxruntime.session_run import SessionRun

_MMAP_THRESHOLD = 65536


@dataclass(frozen=True)
class Settings:
    """Where a session departs from the defaults."""

    pattern: bool = True
    external: bool = False
    """Its weights have been moved to a file of their own."""
    mapped: bool = False
    """glibc maps each large block by itself, and so gives it back when it is freed."""
    arena: bool = True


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

_runs: WeakKeyDictionary[Lifetimes, SessionRun] = WeakKeyDictionary()
_heaps: WeakKeyDictionary[Optimised, dict[Settings, list[Heap]]] = WeakKeyDictionary()


class Session(Process):
    reserved_adds = "reuse, a memory pattern and doubling"

    def __init__(self, job: Job, settings: Settings = Settings()) -> None:
        super().__init__(job)
        self._usage, self._settings = job.runs[0].usage.unfolded, settings
        self._graph = self._usage.lifetimes.graph

    @property
    def reserved(self) -> int:
        return sum(self.arena.sizes)

    @property
    def touched(self) -> int:
        return sum(self.arena.touched)

    @cached_property
    def least(self) -> int:
        return max(self._usage.peak or 0, *map(self._peak_after, self._loaded))

    @property
    def loading_peak(self) -> int:
        return max(heap.peak for heap in self._loaded)

    @property
    def failure(self) -> str:
        if self.loading_peak >= self.least:
            return "loading the model holds its weights more than once"
        return "a session also has its arena, and the holes that loading leaves"

    def cures(self) -> Iterator[Cure]:
        return (Cure(words, Session(self.job, each)) for words, each in _CURES.items())

    @cached_property
    def arena(self) -> BfcArena:
        kept = self._graph.in_arena if isinstance(self._graph, Optimised) else ()
        return runs.replay(self._run.requests(self._number), kept, self._settings.pattern)

    @property
    def _run(self) -> SessionRun:
        lifetimes = self._usage.lifetimes
        if lifetimes not in _runs:
            _runs[lifetimes] = SessionRun(lifetimes)
        return _runs[lifetimes]

    def _number(self, size: Dim) -> int:
        return max(self._usage.number(size) or 0, 0)

    @cached_property
    def _loaded(self) -> list[Heap]:
        """The heap after each way in which the weights may be stored."""
        graph, settings = self._graph, replace(self._settings, pattern=True, arena=True)
        if not isinstance(graph, Optimised):  # It is no ONNX model, so it has no file to load.
            heap = Heap()
            heap.map(
                0, self._usage.bytes_of(b for b in self._usage.trace.buffers if b.resident) or 0
            )
            return [heap]
        heaps = _heaps.setdefault(graph, {})
        if settings not in heaps:
            threshold = _MMAP_THRESHOLD if settings.mapped else None
            stored = loading.ways_stored(graph, settings.external)
            heaps[settings] = [loading.load(graph, external, threshold) for external in stored]
        return heaps[settings]

    def _peak_after(self, loaded: Heap) -> int:
        usage, heap = self._usage, deepcopy(loaded)
        if not self._settings.arena:
            kept = self._graph.in_arena if isinstance(self._graph, Optimised) else ()
            heap.map(0, (usage.activation_peak or 0) + sum(kept))
            return heap.peak
        inputs = usage.bytes_of({usage.lifetimes.buffer_of[t] for t in self._graph.inputs}) or 0
        heap.map(0, inputs + self._run.outside_arena(self._number))
        for size, touched in zip(self.arena.sizes, self.arena.touched):
            heap.allocate(size, touched, loading.ALIGNMENT)
            heap.allocate(BfcArena.bookkeeping(size))
        return heap.peak
