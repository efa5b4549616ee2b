"""Where each part of each tenant is during a phase, and what moves between two phases."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from liverange.commands.phases.file import Part, PhaseSpec
from liverange.commands.phases.tenants import PlannedTenant
from liverange.jobs.job import Job
from liverange.results.phases import Handoff, Phase

_LASTING = ("weights", "optimizer")
"""The parts that wait on the host. The others are dropped, and made again."""


@dataclass(frozen=True)
class PhaseMemory:
    """In a phase, each process has a job: the running tenant's, or only to hold some tensors."""

    tenants: Mapping[str, PlannedTenant]
    unified: bool

    def phase(self, spec: PhaseSpec, seconds: float | None = None) -> Phase:
        held, jobs = self._held(spec), self._jobs(spec)
        live = sum(job.peak or 0 for _, job in jobs)
        device, host = self._totals(live, self._lasting - self._first(spec))
        # A tenant that waits keeps its process, and so its overhead.
        required = sum(tenant.required(job) for tenant, job in jobs) + device - live
        required += sum(tenant.overhead_bytes for tenant in self.tenants.values())
        run = spec.run.name if spec.run else None
        required += 0 if run else self._for_weight_update(held)
        return Phase(spec.name, run, self._names(held), device, host, seconds, required)

    def _jobs(self, spec: PhaseSpec) -> list[tuple[PlannedTenant, Job]]:
        """A tenant that shares weights is in their owner's process."""
        held: dict[str, list[int]] = defaultdict(list)
        parts = self._held(spec)
        for name, found in self.tenants.items():
            for part in filter(parts.__contains__, found.tensors):
                held[found.tenant.shares or name] += found.tensors[part]
        jobs = []
        if spec.run:
            running = self.tenants[spec.run.name]
            job, beside = running.job, held.pop(spec.run.shares or spec.run.name, [])
            jobs.append((running, replace(job, held=(*beside, *job.held)) if beside else job))
        return jobs + [(self.tenants[name], Job((), held=tuple(own))) for name, own in held.items()]

    def _for_weight_update(self, held: set[Part]) -> int:
        """An update gathers one tensor at a time in fp32, and casts it for the other tenant."""
        owners = [self.tenants[part.tenant] for part in held if part.name == "weights"]
        if all(owner.tenant.kind != "train" for owner in owners):
            return 0
        takers = (owner for owner in owners if owner.tenant.kind != "train")
        whole = (
            max(t.tensors[t.tenant.weights], default=0) * t.plan.settings["tp"] * (t.shards or 1)
            for t in takers
            if not t.tenant.shares
        )
        return 3 * max(whole, default=0)

    def handoff(self, after: PhaseSpec, before: PhaseSpec, bandwidth: int | None) -> Handoff:
        old, new, lasting = self._last(after), self._first(before), self._lasting
        leaving, arriving = old - new, new - old
        out, back = (set[Part]() if self.unified else p & lasting for p in (leaving, arriving))
        if self.unified:
            device, host = max(self._bytes(side | lasting) for side in (old, new)), 0
        else:  # The host takes what leaves while it still has what is about to arrive.
            device, host = max(map(self._bytes, (old, new))), self._bytes(lasting - (old & new))
        return Handoff(
            after.name,
            before.name,
            *(self._names(out), self._names(back)),
            *(self._names(leaving - lasting), self._names(arriving - lasting)),
            *(self._bytes(out), self._bytes(back), device, host),
            self._bytes(out | back) / bandwidth if bandwidth else None,
        )

    def never_leaving(self, spec: PhaseSpec) -> PhaseSpec:
        """The same phase if no tenant gave up its weights, cache or optimizer state."""
        state = {part for part in self._sizes if part.name != "gradients"}
        return replace(spec, hold=spec.hold | state)

    @cached_property
    def _sizes(self) -> dict[Part, int]:
        return {part: n for found in self.tenants.values() for part, n in found.parts.items()}

    @cached_property
    def _lasting(self) -> set[Part]:
        return {part for part in self._sizes if part.name in _LASTING}

    def _held(self, spec: PhaseSpec) -> set[Part]:
        """The running tenant's own parts are within its peak."""
        return set(spec.hold).difference(spec.run.parts if spec.run else ())

    def _first(self, spec: PhaseSpec) -> set[Part]:
        """What is on the device when a phase starts. A trainer makes its gradients as it runs."""
        own = spec.run.parts if spec.run else ()
        return self._held(spec) | {part for part in own if part.name != "gradients"}

    def _last(self, spec: PhaseSpec) -> set[Part]:
        return self._held(spec).union(spec.run.parts if spec.run else ())

    def _totals(self, on_device: int, waiting: Iterable[Part]) -> tuple[int, int]:
        host = self._bytes(waiting)
        return (on_device + host, 0) if self.unified else (on_device, host)

    def _bytes(self, parts: Iterable[Part]) -> int:
        return sum(self._sizes[part] for part in parts)

    def _names(self, parts: set[Part]) -> list[str]:
        return [str(part) for part, size in self._sizes.items() if part in parts and size]
