"""One step through all the phases: its memory, its times and its notes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from liverange.commands.phases.file import Part, PhaseFile
from liverange.commands.phases.memory import PhaseMemory
from liverange.commands.phases.step_log import StepLog
from liverange.commands.phases.tenants import PlannedTenant
from liverange.commands.phases.utilization import UtilizationSearch
from liverange.results.phases import Handoff, LogCounts, Phase, PhaseBasis, PhasePlan, TenantPlan
from liverange.results.serving import ServingPlan
from liverange.support.notes import Note


@dataclass(frozen=True)
class PhaseCycle:
    file: PhaseFile
    memory: PhaseMemory
    log: StepLog | None

    def result(self) -> PhasePlan:
        file, memory, log = self.file, self.memory, self.log
        tenants = {name: self._tenant(found) for name, found in memory.tenants.items()}
        counts = LogCounts(len(log.steps), log.incomplete, log.paused) if log else None
        resident = [memory.phase(memory.never_leaving(spec)) for spec in file.phases]
        source, own = file.key_paths.source, tenants.items()
        return PhasePlan(
            basis=PhaseBasis(source, file.budget, file.bandwidth, counts, tenants, self._largest),
            phases=self.phases,
            handoffs=self.handoffs,
            unified=memory.unified,
            resident_bytes=max(phase.device_bytes for phase in resident),
            resident_required_bytes=max(phase.required_bytes for phase in resident),
            host_budget_bytes=None if memory.unified else file.host_budget,
            step_seconds=self.step_seconds,
            handoff_seconds=self.handoff_seconds,
            untimed_seconds=log.untimed_seconds if log else None,
            other_timers=log.others if log else {},
            warnings=[
                *(*self._memory_notes(), *self._tenant_notes(), *self._log_notes()),
                *(f"{name}: {note}" for name, tenant in own for note in tenant.plan.warnings),
            ],
        )

    def _tenant(self, found: PlannedTenant) -> TenantPlan:
        tenant, parts = found.tenant, {part.name: size for part, size in found.parts.items()}
        shared = self.memory.tenants[tenant.shares].parts[tenant.weights] if tenant.shares else 0
        peak = (found.job.peak or 0) + shared
        return TenantPlan(tenant.kind, found.plan, parts, peak, tenant.shares)

    @cached_property
    def phases(self) -> list[Phase]:
        log, phases = self.log, self.file.phases
        if log is None:
            return [self.memory.phase(spec, spec.seconds) for spec in phases]
        return [
            replace(self.memory.phase(spec, log.seconds(index)), timers=log.within[spec.name])
            for index, spec in enumerate(phases)
        ]

    @cached_property
    def handoffs(self) -> list[Handoff]:
        phases = self.file.phases
        link = None if self.log else self.file.bandwidth  # A log's phases include the copying.
        return [self.memory.handoff(*pair, link) for pair in zip(phases, (*phases[1:], phases[0]))]

    def _largest(self, all_stay: bool) -> dict[str, float | None]:
        phases = [self.memory.never_leaving(t) if all_stay else t for t in self.file.phases]
        room = self.file.budget.size if self.file.budget else 0
        return {name: search.largest(phases, room) for name, search in self._searches.items()}

    @property
    def _engines(self) -> dict[str, ServingPlan]:
        plans = ((name, found.plan) for name, found in self.memory.tenants.items())
        return {name: plan for name, plan in plans if isinstance(plan, ServingPlan)}

    @property
    def step_seconds(self) -> float | None:
        if self.log:
            return self.log.step_seconds
        running = [phase.seconds for phase in self.phases if phase.run]
        if None in running or self.handoff_seconds is None:
            return None
        return sum(seconds or 0.0 for seconds in running) + self.handoff_seconds

    @property
    def handoff_seconds(self) -> float | None:
        idle = {index: phase.seconds for index, phase in enumerate(self.phases) if not phase.run}
        if self.log:
            return self.log.seconds(*idle)
        moves = any(handoff.to_host or handoff.to_device for handoff in self.handoffs)
        if moves and self.file.bandwidth is None and (not idle or None in idle.values()):
            return None
        times = (*idle.values(), *(handoff.seconds for handoff in self.handoffs))
        return sum(seconds or 0.0 for seconds in times)

    @cached_property
    def _searches(self) -> dict[str, UtilizationSearch]:
        file = self.file
        return {
            name: UtilizationSearch(file, self.memory, file.tenants[name])
            for name, plan in self._engines.items()
            if file.budget and plan.kv_bytes_per_token
        }

    def _memory_notes(self) -> Iterator[str]:
        budget = self.file.budget
        yield from (*(budget.notes if budget else ()), *self.file.notes)
        if budget and budget.device and budget.device.unified and not self.memory.unified:
            yield Note(
                "unified-device",
                f"{budget.device.name} has one memory for host and device. Set unified = true.",
            )
        if self.memory.unified and self.file.host_budget is not None:
            yield Note(
                "unused-option", "host_budget is not used, since host and device are one memory."
            )

    def _tenant_notes(self) -> Iterator[str]:
        phases = self.file.phases
        for name, found in self.memory.tenants.items():
            gradients, settings = Part(name, "gradients"), found.plan.settings
            if all(spec.run is not found.tenant for spec in phases):
                yield Note("idle-tenant", f"no phase runs {name}.")
            for earlier, spec in zip((phases[-1], *phases), phases):
                if (
                    spec.run is found.tenant
                    and earlier.run is not spec.run
                    and (gradients in earlier.hold and settings["microbatches"] == 1)
                ):
                    yield Note(
                        "dropped-gradients",
                        f"{spec.name} is planned to drop {gradients} before it starts. To add to "
                        "them, set microbatches = 2.",
                    )
            owner = self.memory.tenants.get(found.tenant.shares or "")
            if owner and owner.plan.settings.get("lora") == 0:
                yield Note(
                    "shared-trained-weights",
                    f"{owner.tenant.name} has no frozen weights, so {name} sees them change. A "
                    "reference model needs its own, unless only adapters are trained.",
                )
            if settings["pp"] > 1:
                yield Note(
                    "fullest-stage",
                    f"{name} is taken at its fullest stage. Another may hold or move more.",
                )

    def _log_notes(self) -> Iterator[str]:
        if self.log and self.log.other_timers:
            listed = ", ".join(self.log.other_timers[:5])
            yield Note(
                "unplaced-timers",
                f"the log has timers that name no phase: {listed}. To show one within a phase, "
                "add it to that phase's timers.",
            )
        for phase in self.phases:
            if sum(phase.timers.values()) > 1.01 * (phase.seconds or 0):
                yield Note(
                    "overlapping-timers",
                    f"the timers in {phase.name} add up to more than it, so some overlap.",
                )
        if self.log and self.log.untimed_seconds < -0.01 * self.log.step_seconds:
            yield Note(
                "overlapping-timers",
                "the phases add up to more than the step, so some of their timers overlap.",
            )
