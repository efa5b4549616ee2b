"""What a runtime supplies beyond its kernels' rules: its allocators and its process.

peak        68.0 GiB   the live tensors
reserved    74.2 GiB   what the allocator holds on a device of no limit
least       70.9 GiB   the least on which the replay runs, since cached blocks can be released
allowance    1.4 GiB   for what the replay cannot know
required    72.9 GiB   the last two, with 0.6 GiB of overhead outside the allocator
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from liverange.analysis.target import KernelRules, Target
from liverange.ir.graph import Graph
from liverange.jobs.devices import Device
from liverange.jobs.job import Job
from liverange.solvers.arena.problem import Block, Packing
from liverange.support.errors import UsageError
from liverange.support.notes import Note
from liverange.support.units import parse_size

# docs/figures.md has the sources of these two.
CUDA_CONTEXT = parse_size("0.6 GiB")
NCCL_BUFFERS = parse_size("1.85 GiB")


class Overhead(NamedTuple):
    """Memory that a process takes outside its allocator."""

    size: int = 0
    what: str = ""


def cuda_overhead(ranks: int) -> Overhead:
    if ranks > 1:
        return Overhead(CUDA_CONTEXT + NCCL_BUFFERS, "the CUDA context and NCCL's buffers")
    return Overhead(CUDA_CONTEXT, "the CUDA context")


class Cure(NamedTuple):
    """A setting under which the same job needs less."""

    setting: str
    """What to do, as in "With SETTING, it fits"."""
    process: "Process"


class Part(NamedTuple):
    """A row of a runtime's own account of its memory. It is within the last total above it."""

    key: str
    """Its name in the JSON."""
    label: str
    size: int
    what: str
    is_total: bool = False


class PackedModel(NamedTuple):
    """A model's file with offsets in it, for a runtime that takes them from there."""

    file: bytes
    graph: Graph
    blocks: Sequence[Block]
    tensors: Sequence[list[str]]
    """The names of those in each block. There are none in scratch."""
    packing: Packing
    steps: Sequence[tuple[str, str]]
    """The node and its operator at each step of the blocks."""
    notes: Sequence[Note]


class Process:
    """One job under one allocator, without the overhead. This one takes just its live tensors."""

    reserved_adds = ""
    """In words, what `reserved` has beyond the live tensors."""

    def __init__(self, job: Job) -> None:
        self.job = job

    @property
    def reserved(self) -> int:
        return self.job.peak or 0

    @property
    def touched(self) -> int | None:
        """Of the reserved bytes, those in pages that are ever used, if only those are paid for."""
        return None

    @property
    def least(self) -> int:
        """The least memory in which the replay runs."""
        return self.job.peak or 0

    @property
    def floor(self) -> int:
        """At most `least`, and known without a replay."""
        return self.job.peak or 0

    @property
    def allowance(self) -> int:
        """By how much a real process may need more than `least`."""
        return 0

    @property
    def allowance_is(self) -> str:
        """In words, what the allowance is for, with its evidence."""
        return ""

    @property
    def failure(self) -> str:
        """Why it can fail where its tensors fit, as in "The tensors would fit, but ..."."""
        return ""

    @property
    def workload(self) -> str:
        """In words, which requests its figures are for, if the dimensions do not say it all."""
        return ""

    def is_within(self, capacity: int) -> bool:
        """A subclass may settle this with less work than the two figures take."""
        return self.least + self.allowance <= capacity

    def refusals(self) -> Iterator[Note]:
        """Reasons why the runtime does not run this job in any amount of memory."""
        return iter(())

    def doubts(self) -> Iterator[Note]:
        """Memory that the replay leaves out and cannot bound. The verdict then stays open."""
        return iter(())

    def cures(self) -> Iterator[Cure]:
        """The mildest comes first."""
        return iter(())

    def parts(self) -> Sequence[Part]:
        """Its own account, which reports show in the place of the usual figures."""
        return ()

    @property
    def declaration(self) -> str:
        """Source code that sets this memory aside."""
        return ""

    def remarks(self) -> Sequence[str]:
        """Sentences that go with its parts."""
        return ()

    def notes(self) -> Iterator[Note]:
        """What a plan's warnings must say of it, even without a limit."""
        return iter(())

    def figures(self) -> dict[str, Any]:
        """Further keys of a plan's JSON."""
        return {}

    def model_file(self) -> bytes:
        """Where the runtime has a `model_suffix`: the model, in the order of this job."""
        raise UsageError("to save the model, leave --allocator out.", "allocator")

    def packed(self, time_limit: float, limit: int | None) -> PackedModel:
        """The same with offsets. Their search ends when `least` would be within `limit`."""
        raise UsageError("to pack the model, leave --allocator out.", "allocator")


@dataclass(frozen=True)
class Allocator:
    """A rule by which a runtime gets memory. This one adds nothing to the live tensors."""

    name = "none"
    is_replayed = False
    """Whether a job can need more than its live tensors."""
    is_portable = True
    """Whether it can be replayed under another runtime's kernels too."""
    is_erratic = False
    """Whether a smaller size often needs much more than a larger one, as in an arena that doubles.
    """
    serves = False
    """Whether it replays runs at the same time, and several models in one process."""

    def process(self, job: Job) -> Process:
        return Process(job)

    def alternatives(self) -> tuple["Allocator", ...]:
        """Others that a search may choose, since they change no result of the job."""
        return ()


NO_ALLOCATOR = Allocator()


@dataclass(frozen=True)
class Runtime(KernelRules):
    """These defaults are of a runtime that plans ahead, and runs on any device."""

    title = ""
    """As in "It fits under TITLE"."""
    has_own_arena = False
    """Whether it places buffers by a rule of its own, so that a packed arena would mislead."""
    model_suffix = ""
    """That of its models' files, if it takes its order and its offsets from them."""

    def with_kernels(self, name: str) -> "Runtime":
        """Itself as built with one of several libraries of kernels."""
        raise UsageError("--kernels is for a .tflite model. Leave it out.", "kernels")

    assumes = ""
    """What a target says of itself once it is placed with this runtime, if that differs."""

    def is_usual_for(self, graph: Graph) -> bool:
        """Whether such a model is usually deployed on it, so that a limit is judged by it."""
        return False

    def allocators(self) -> tuple[Allocator, ...]:
        """Its default comes first."""
        return (NO_ALLOCATOR,)

    def overhead(self, device: Device | None, ranks: int) -> Overhead:
        return cuda_overhead(ranks) if device else Overhead()

    def runs_on(self, device: Device) -> bool:
        return True

    def placed_on(self, device: Device | None, backend: str | None) -> "Runtime":
        """Itself with the kernels that it takes on this device, or on this kind of processor."""
        return self


def runtime_of(target: Target) -> Runtime:
    return target.runtime if isinstance(target.runtime, Runtime) else Runtime()
