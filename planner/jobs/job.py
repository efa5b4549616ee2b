"""A job: what one process does with one allocator, as a sequence of runs.

A run is one execution of a graph at one binding. Runs share the resident tensors that have the same
name, such as weights, so a job may train at several lengths and then evaluate:

    Job((Run(step_at_512, passes), Run(step_at_2048, passes), Run(evaluation)))

A runtime replays the whole job, because each run finds the free blocks that earlier ones left.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple, Self

from liverange.analysis.trace import Buffer, Trace
from liverange.analysis.usage import Usage
from liverange.ir.tensors import Role

REPEATS = 3
"""The first run makes lazy state, the second finds its free blocks, and the third the second's."""
Loading = Literal["tensors", "reserved", "flattened", "cloned"]
"""How whole weights arrive: one by one; into one block that was reserved for them; or one by one,
to be moved into one flat buffer, either through the host or through clones on the device."""
_PASS_OF_PHASE = {"forward": "F", "recompute": "B", "backward": "B", "optimizer": "O"}


class Pass(NamedTuple):
    """One micro-batch's forward or backward pass through one chunk of layers."""

    chunk: int
    microbatch: int
    is_backward: bool


@dataclass(frozen=True)
class Run:
    usage: Usage
    passes: tuple[Pass, ...] = ()
    """The schedule of a training step, which the optimizer follows. A trace has one micro-batch.
    Without a schedule, the trace runs once from its start to its end."""
    kept_by_loss: frozenset[str] = frozenset()
    """The tensors that a loop's `loss` variable keeps, until the next forward pass replaces it."""
    grows_cache: bool = False
    """Whether the KV cache is allocated as it is written, and freed when the run ends."""


class Allowance(NamedTuple):
    """A bound on memory that no run's graph has, such as that of uneven routing."""

    size: int
    what: str
    is_block: bool = False
    """Whether it is a collective's block, which the process's own allowance may cover. Streams
    that share no cache then leave more stray segments too."""


@dataclass(frozen=True)
class Job:
    runs: tuple[Run, ...]
    lazy_gradients: bool = True
    """Whether the first micro-batch's gradients become the sums, as `.grad` does. If not, the sums
    lie in one buffer from the start."""
    loading_shards: int = 1
    """Above 1, each block's weights are loaded whole, and then cut into so many shards."""
    loading: Loading = "tensors"
    concurrency: int = 1
    """How many of its runs may be under way at one time."""
    held: tuple[int, ...] = ()
    """The bytes of further tensors that stay on the device, and that no run's graph has."""
    borrows_weights: bool = False
    """Whether the runs read weights that are among those, in the place of their graphs' own."""
    allowances: tuple[Allowance, ...] = ()
    stray_blocks: int = 2
    """How many large blocks a real job may place worse than the replay. Runs that were chosen to
    pin cached blocks have such blocks in them already."""
    sizes: str | None = None
    """For a runtime that adds smaller requests itself: `fixed` if there are none."""

    @classmethod
    def repeating(cls, run: Run, **settings: Any) -> Self:
        """The same run again and again."""
        return cls((run,) * REPEATS, **settings)

    @cached_property
    def usages(self) -> list[Usage]:
        """Those of its distinct runs."""
        return list(dict.fromkeys(run.usage for run in self.runs))

    @cached_property
    def peak(self) -> int | None:
        """The most live bytes in any run. None while a dimension has no value."""
        peaks = [usage.peak for usage in self.usages]
        if None in peaks:
            return None
        return sum(self.held) + max(map(self._peak_of, self.usages), default=0)

    def _peak_of(self, usage: Usage) -> int:
        borrowed = usage.bytes_with_role(Role.WEIGHT) if self.borrows_weights else 0
        return (usage.peak or 0) - (borrowed or 0) + self.resident_beside(usage)

    def resident_beside(self, usage: Usage) -> int:
        """What other runs keep on the device during this one, such as the optimizer's state."""
        others = {other.trace: other for other in self.usages if other.trace is not usage.trace}
        if not others:
            return 0
        sizes = {
            resident_name(buffer): other.number(buffer.size) or 0
            for other in others.values()
            for buffer in other.trace.buffers
            if buffer.resident and not (self.lazy_gradients and buffer.role is Role.GRADIENT)
        }
        own = {resident_name(buffer) for buffer in usage.trace.buffers if buffer.resident}
        return sum(size for name, size in sizes.items() if name not in own)


def resident_name(buffer: Buffer) -> str:
    """The name under which runs share it."""
    return f"{buffer.role.value}:{buffer.name}"


def steps_by_pass(trace: Trace, chunks: int) -> list[Sequence[int]] | None:
    """The steps of each chunk's forward and backward pass in turn, and then the optimizer's.

    None if the order of the nodes mixes the passes, so that no schedule can repeat them.
    """
    kinds = [_PASS_OF_PHASE.get(node.phase) for node in trace.steps]
    groups = [(kind, list(steps)) for kind, steps in groupby(range(len(kinds)), kinds.__getitem__)]
    if [kind for kind, _ in groups if kind] != [*"FB" * chunks, "O"]:
        return None
    return [steps for kind, steps in groups if kind]
