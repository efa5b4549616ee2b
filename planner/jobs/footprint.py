"""What a job needs of each device: its ranks' replays, with the allowance and the overhead."""

from collections.abc import Sequence
from functools import cached_property

from liverange.analysis.interval_bounds import cannot_fit
from liverange.analysis.usage import Usage
from liverange.ir.tensors import Role
from liverange.jobs.job import REPEATS, Job, Run
from liverange.jobs.memory_limit import MemoryLimit
from liverange.jobs.runtime import Process
from liverange.jobs.verdict import Demand, Verdict, judge
from liverange.support.notes import Note


class Footprint(Demand):
    """`jobs` has one for each distinct rank, the fullest first. Nothing is replayed until asked."""

    def __init__(
        self,
        jobs: Sequence[Job],
        limit: MemoryLimit,
        at_least: int = 0,
        processes: Sequence[Process] = (),
    ) -> None:
        accuracies = {usage.binding.accuracy for job in jobs for usage in job.usages}
        worst = "lower_bound" if "lower_bound" in accuracies else max(accuracies)
        super().__init__(None, worst, at_least)
        self.jobs, self.limit, self._processes = jobs, limit, processes

    @classmethod
    def of(cls, usage: Usage, limit: MemoryLimit, beside: Sequence[Usage] = ()) -> "Footprint":
        """Of a process that runs one graph again and again, and perhaps others beside it."""
        runs = tuple(map(Run, (usage, *beside))) * REPEATS
        return cls([Job(runs, sizes=limit.sizes, concurrency=limit.concurrency)], limit)

    def under(self, limit: MemoryLimit) -> "Footprint":
        """The same jobs with another budget, allocator or overhead."""
        shared = self.processes if limit.allocator == self.limit.allocator else ()
        return Footprint(self.jobs, limit, self.at_least, shared)

    @cached_property
    def processes(self) -> Sequence[Process]:
        return self._processes or [self.limit.allocator.process(job) for job in self.jobs]

    @property
    def fullest(self) -> Process:
        return self.processes[0]

    @property
    def is_known(self) -> bool:
        return all(job.peak is not None for job in self.jobs)

    @property
    def peak(self) -> int | None:
        return max(job.peak or 0 for job in self.jobs) if self.is_known else None

    @cached_property
    def neediest(self) -> Process:
        """The rank that requires most. Fragmentation can make it another than the fullest."""
        found = self.fullest
        for process in self.processes[1:]:
            found = found if process.is_within(found.least + found.allowance) else process
        return found

    @property
    def allowance(self) -> int | None:
        return self.neediest.allowance if self.is_known else None

    @property
    def required(self) -> int | None:
        if not self.is_known:
            return None
        return self.neediest.least + self.neediest.allowance + self.limit.overhead.size

    def exceeds(self, limit: int) -> bool:
        capacity = limit - self.limit.overhead.size
        if self.peak is not None:
            is_over = any(process.floor > capacity for process in self.processes)
            return is_over or not all(process.is_within(capacity) for process in self.processes)
        usage = self.jobs[0].usages[0]
        floor = max(self.at_least, usage.bytes_with_role(Role.WEIGHT) or 0)
        return floor > capacity or cannot_fit(usage, max(capacity, 0))

    def refusals(self) -> list[Note]:
        return list(self.fullest.refusals()) if self.is_known else []

    def doubts(self) -> list[Note]:
        return [*self.limit.doubts, *(self.fullest.doubts() if self.is_known else ())]

    def judged(self, refusals: Sequence[Note] = (), doubts: Sequence[Note] = ()) -> Verdict:
        budget = self.limit.budget
        return judge(self, budget.size if budget else None, refusals, doubts)

    @cached_property
    def fits(self) -> bool | None:
        return self.judged().fits

    @cached_property
    def cure(self) -> tuple[str, int] | None:
        """The first setting with which it is within the budget, and what it then requires."""
        for cures in zip(*(process.cures() for process in self.processes)):
            cured = Footprint(self.jobs, self.limit, processes=[cure.process for cure in cures])
            if cured.fits is not False:
                return cures[0].setting, cured.required or 0
        return None
