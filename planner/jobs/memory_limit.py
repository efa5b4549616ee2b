"""What a job must fit in, and by which of its figures that is judged.

`--budget 24GB` alone limits the live tensors. With `--device`, or with `--allocator`, the question
is whether the job runs: whether the allocator serves every request in what the overhead leaves.
"""

from dataclasses import dataclass

from liverange.analysis.target import Target
from liverange.jobs.devices import Budget
from liverange.support.errors import UsageError
from liverange.support.units import format_size, lacks_unit, parse_size, size_notes

ALLOCATORS = ("caching", "expandable", "onnxruntime", "none")

# docs/figures.md has the sources of these two.
CUDA_CONTEXT = parse_size("0.6 GiB")
NCCL_BUFFERS = parse_size("1.85 GiB")
_LEAST_LIKELY_OVERHEAD = 2**16


@dataclass(frozen=True)
class Room:
    budget: Budget | None = None
    allocator: str = "none"
    overhead: int = 0
    overhead_is: str = ""
    """What the overhead stands for, in words."""
    judges_process: bool = False
    """Whether "fits" means that the job runs, and not only that its tensors fit."""
    vouches: bool = True
    """False where the plan is of a runtime on the CPU, and the device is a GPU."""
    notes: tuple[str, ...] = ()

    @property
    def for_tensors(self) -> int:
        """No job whose live tensors take more can fit."""
        size = self.budget.size if self.budget else 0
        return max(size - self.overhead * self.judges_process, 0)


def find_room(
    budget: Budget | None,
    target: Target,
    allocator: str | None = None,
    overhead: int | str | None = None,
    ranks: int = 1,
) -> Room:
    """`ranks` is the number of devices that work together."""
    runtime, device = target.runtime, budget.device if budget else None
    if allocator == "onnxruntime" and not runtime.has_own_arena:
        raise UsageError("--allocator onnxruntime is that runtime's. Add --target onnxruntime.")
    size, words = runtime.overhead()
    if runtime.processor == "cuda" or (device and not runtime.processor):
        size, words = CUDA_CONTEXT, "the CUDA context"
        if ranks > 1:
            size, words = size + NCCL_BUFFERS, f"{words} and NCCL's buffers"
    notes = [*(budget.notes if budget else ()), *size_notes(overhead=overhead)]
    if overhead is not None:
        size, words = parse_size(overhead), "the overhead that was given"
        if lacks_unit(overhead) and parse_size(f"{overhead}GiB") and size < _LEAST_LIKELY_OVERHEAD:
            meant = f"For gibibytes, write --overhead {overhead}GiB."
            notes.append(f"the overhead is only {format_size(size)}. {meant}")
    vouches = not (device and runtime.processor == "cpu")
    if device and not vouches:
        notes.append(
            f"target {target.name} is planned on a CPU. On {device.name} it has other kernels and "
            "workspaces, so this plan cannot say that it fits there."
        )
    judges = bool(device or allocator)
    return Room(budget, allocator or runtime.allocator, size, words, judges, vouches, tuple(notes))
