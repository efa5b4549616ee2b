"""What a job must fit in, with the allocator and the overhead that it has there."""

from dataclasses import dataclass

from liverange.analysis.target import Target
from liverange.jobs.devices import Budget, Device
from liverange.jobs.runtime import NO_ALLOCATOR, Allocator, Overhead, runtime_of
from liverange.support.errors import UsageError
from liverange.support.notes import Note
from liverange.support.units import format_size, lacks_unit, parse_size, size_notes

_LEAST_LIKELY_OVERHEAD = 2**16


@dataclass(frozen=True)
class MemoryLimit:
    budget: Budget | None = None
    allocator: Allocator = NO_ALLOCATOR
    overhead: Overhead = Overhead()  # noqa: RUF009
    doubts: tuple[Note, ...] = ()
    """Why no plan under this limit can be said to fit."""
    notes: tuple[str, ...] = ()
    sizes: str | None = None
    concurrency: int = 1
    """These two are for the job of a model that is served: see `Job`."""

    @property
    def device(self) -> Device | None:
        return self.budget.device if self.budget else None

    @property
    def for_tensors(self) -> int:
        """No job whose live tensors take more can fit."""
        return max(self.budget.size - self.overhead.size, 0) if self.budget else 0


def memory_limit(
    budget: Budget | None,
    target: Target,
    allocator: Allocator | None = None,
    overhead: int | str | None = None,
    ranks: int = 1,
) -> MemoryLimit:
    """The runtime's own allocator and overhead, unless others are given.

    `ranks` is the number of devices that work together.
    """
    runtime, device = runtime_of(target), budget.device if budget else None
    own = {each.name: each for each in runtime.allocators()}
    if allocator and not allocator.is_portable and allocator.name not in own:
        name = allocator.name
        raise UsageError(f"--allocator {name} is that runtime's. Add --target {name}.", "allocator")
    chosen = own.get(allocator.name, allocator) if allocator else runtime.allocators()[0]
    notes, outside = [*(budget.notes if budget else ())], runtime.overhead(device, ranks)
    if overhead is not None:
        outside = Overhead(parse_size(overhead), "the overhead that was given")
        notes += [*size_notes(overhead=overhead), *_unit_notes(overhead)]
    doubts = []
    if device and not runtime.runs_on(device):
        words = (
            f"target {target.name} is planned on a CPU. On {device.name} it has other kernels and "
            "workspaces, so this plan cannot say that it fits there."
        )
        doubts.append(Note("other-processor", words, "device"))
    return MemoryLimit(budget, chosen, outside, tuple(doubts), (*notes, *doubts))


def _unit_notes(overhead: int | str) -> list[Note]:
    size = parse_size(overhead)
    if (
        not (lacks_unit(overhead) and parse_size(f"{overhead}GiB"))
        or size >= _LEAST_LIKELY_OVERHEAD
    ):
        return []
    meant = f"For gibibytes, write --overhead {overhead}GiB."
    return [Note("missing-unit", f"the overhead is only {format_size(size)}. {meant}", "overhead")]
