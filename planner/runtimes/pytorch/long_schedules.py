"""GPipe keeps every micro-batch in flight, and thousands of them would take minutes to replay.

So the first ones are replayed, and all that they need beyond the model's state is scaled up. That
errs high, since it also scales what does not grow, such as cuBLAS's workspace.
"""

import math
from dataclasses import dataclass, replace
from itertools import takewhile

from liverange.ir.tensors import Role
from liverange.jobs.job import Job, Run

MAX_REPLAYED = 128


@dataclass(frozen=True)
class Sample:
    job: Job
    factor: float = 1
    state: int = 0
    """Bytes that the number of micro-batches does not change."""

    def scaled(self, size: int) -> int:
        """A figure of the whole job, from the same of the sample."""
        if self.factor == 1:
            return size
        return size + math.ceil(max(size - self.state, 0) * (self.factor - 1))


def sample_of(job: Job) -> Sample:
    most = max(map(_gpipe_microbatches, job.runs), default=0)
    if most <= MAX_REPLAYED:
        return Sample(job)
    runs = tuple(
        replace(run, passes=tuple(p for p in run.passes if p.microbatch < MAX_REPLAYED))
        for run in job.runs
    )
    state = sum(job.usages[0].bytes_with_role(role) or 0 for role in (Role.WEIGHT, Role.OPTIMIZER))
    return Sample(replace(job, runs=runs), most / MAX_REPLAYED, state)


def _gpipe_microbatches(run: Run) -> int:
    """How many there are if every forward pass comes before the first backward pass, or else 0."""
    ahead = list(takewhile(lambda each: not each.is_backward, run.passes))
    return ahead[-1].microbatch + 1 if ahead and 2 * len(ahead) == len(run.passes) else 0
