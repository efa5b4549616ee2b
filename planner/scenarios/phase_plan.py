"""The result of `phases`."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from liverange.ir.files import PathLike
from liverange.report.html.mixin import HtmlReport
from liverange.results import FORMAT, Plan, as_dict
from liverange.scenarios.phase_file import Part, PhaseFile
from liverange.scenarios.phase_memory import Handoff, Memory, Phase
from liverange.scenarios.phase_tenants import Planned
from liverange.scenarios.phase_utilization import UtilizationSearch
from liverange.scenarios.serving_plan import ServingPlan
from liverange.scenarios.step_log import StepLog
from liverange.units import format_size

_FIGURES = (
    *("format", "unified", "peak_bytes", "peak_phase", "host_peak_bytes", "resident_bytes"),
    *("budget_bytes", "host_budget_bytes", "fits", "max_utilization", "resident_max_utilization"),
    *("step_seconds", "handoff_seconds", "handoff_share", "untimed_seconds", "warnings"),
)


class PhasePlan(HtmlReport):
    """One step of tenants that take turns. A time is None if nothing gives it."""

    def __init__(self, file: PhaseFile, memory: Memory, log: StepLog | None) -> None:
        self._file, self._memory, self._log = file, memory, log
        turns = file.turns
        self.phases: list[Phase] = [
            memory.phase(turn, log.seconds(index) if log else turn.seconds)
            for index, turn in enumerate(turns)
        ]
        link = None if log else file.bandwidth  # A log's phases include the copying.
        self.handoffs: list[Handoff] = [
            memory.handoff(after, before, link)
            for after, before in zip(turns, (*turns[1:], turns[0]))
        ]
        """The one after each phase. The last leads to the next step's first phase."""

    @property
    def format(self) -> int:
        return FORMAT

    @property
    def tenants(self) -> dict[str, Plan]:
        """Each tenant's own `serve` or `train` plan."""
        return {name: found.plan for name, found in self._memory.tenants.items()}

    @property
    def unified(self) -> bool:
        return self._memory.unified

    @property
    def peak_bytes(self) -> int:
        """A hand-off never holds more on the device than the phases on its two sides."""
        return max(phase.device_bytes for phase in self.phases)

    @property
    def peak_phase(self) -> str:
        return max(self.phases, key=lambda phase: phase.device_bytes).name

    @property
    def host_peak_bytes(self) -> int:
        """A hand-off never holds less on the host than the phases on its two sides."""
        return max(handoff.host_bytes for handoff in self.handoffs)

    @property
    def resident_bytes(self) -> int:
        """The peak if no tenant gave up its weights, cache or optimizer state."""
        memory = self._memory
        return max(memory.phase(memory.never_leaving(t)).device_bytes for t in self._file.turns)

    @property
    def budget_bytes(self) -> int | None:
        return self._file.budget.size if self._file.budget else None

    @property
    def host_budget_bytes(self) -> int | None:
        return None if self.unified else self._file.host_budget

    @property
    def fits(self) -> bool | None:
        """Whether device and host hold every phase, and each engine's pool its batch."""
        if self.host_budget_bytes is not None and self.host_peak_bytes > self.host_budget_bytes:
            return False
        if self.budget_bytes is None:
            return None
        return self.peak_bytes <= self.budget_bytes and not self._starved

    @cached_property
    def max_utilization(self) -> dict[str, float | None]:
        """For each engine, the largest `utilization` in steps of 0.01 that fits the device."""
        turns, room = self._file.turns, self.budget_bytes or 0
        return {name: search.largest(turns, room) for name, search in self._searches.items()}

    @cached_property
    def resident_max_utilization(self) -> dict[str, float | None]:
        """The same if no tenant left the device."""
        turns = [self._memory.never_leaving(turn) for turn in self._file.turns]
        room = self.budget_bytes or 0
        return {name: search.largest(turns, room) for name, search in self._searches.items()}

    @property
    def step_seconds(self) -> float | None:
        if self._log:
            return self._log.step_seconds
        running = [phase.seconds for phase in self.phases if phase.run]
        if None in running or self.handoff_seconds is None:
            return None
        return sum(seconds or 0.0 for seconds in running) + self.handoff_seconds

    @property
    def handoff_seconds(self) -> float | None:
        """The phases in which no tenant runs, and without a log the time on the link too."""
        idle = {index: phase.seconds for index, phase in enumerate(self.phases) if not phase.run}
        if self._log:
            return self._log.seconds(*idle)
        moves = any(handoff.to_host or handoff.to_device for handoff in self.handoffs)
        if moves and self._file.bandwidth is None and (not idle or None in idle.values()):
            return None
        times = (*idle.values(), *(handoff.seconds for handoff in self.handoffs))
        return sum(seconds or 0.0 for seconds in times)

    @property
    def handoff_share(self) -> float | None:
        step, handoffs = self.step_seconds, self.handoff_seconds
        return handoffs / step if step and handoffs is not None else None

    @property
    def untimed_seconds(self) -> float | None:
        """From a log: the median of a step's time less its phases'."""
        return self._log.untimed_seconds if self._log else None

    @property
    def warnings(self) -> list[str]:
        own = (f"{name}: {note}" for name, plan in self.tenants.items() for note in plan.warnings)
        return [*self._memory_notes(), *self._tenant_notes(), *self._log_notes(), *own]

    def to_dict(self) -> dict[str, Any]:
        """The JSON of this step."""
        log = self._log
        return {
            **{name: getattr(self, name) for name in _FIGURES},
            "tenants": list(map(_tenant_dict, self._memory.tenants.values())),
            "phases": list(map(as_dict, self.phases)),
            "handoffs": list(map(as_dict, self.handoffs)),
            "log": log
            and {"used": len(log.steps), "incomplete": log.incomplete, "paused": log.paused},
        }

    def write_csv(self, path: PathLike) -> None:
        """Write the table of phases and hand-offs."""
        from liverange.report.phases import write_phase_table

        write_phase_table(self, path)

    def __str__(self) -> str:
        from liverange.report.phases import phases_text

        return phases_text(self)

    def __repr__(self) -> str:
        return str(self)

    @property
    def _engines(self) -> dict[str, ServingPlan]:
        return {name: plan for name, plan in self.tenants.items() if isinstance(plan, ServingPlan)}

    @property
    def _starved(self) -> dict[str, ServingPlan]:
        """The engines whose pool is too small for their batch."""
        pooled = ((n, plan) for n, plan in self._engines.items() if plan.settings["utilization"])
        return {name: plan for name, plan in pooled if plan.fits is False}

    @cached_property
    def _searches(self) -> dict[str, UtilizationSearch]:
        file = self._file
        return {
            name: UtilizationSearch(file, self._memory, file.tenants[name], plan.overhead_bytes)
            for name, plan in self._engines.items()
            if file.budget and plan.kv_bytes_per_token
        }

    def _memory_notes(self) -> Iterator[str]:
        budget = self._file.budget
        overhead = sum(plan.overhead_bytes for plan in self._engines.values())
        if budget and 0 <= budget.size - self.peak_bytes < overhead:
            yield (
                f"the room to spare is less than the {format_size(overhead)} that engines take "
                "outside their tensors."
            )
        if budget and budget.device and budget.device.unified and not self.unified:
            yield f"{budget.device.name} has one memory for host and device. Set unified = true."
        if self.unified and self._file.host_budget is not None:
            yield "host_budget is not used, since host and device are one memory."

    def _tenant_notes(self) -> Iterator[str]:
        turns = self._file.turns
        for name, found in self._memory.tenants.items():
            gradients, settings = Part(name, "gradients"), found.plan.settings
            if all(turn.run is not found.tenant for turn in turns):
                yield f"no phase runs {name}."
            for earlier, turn in zip((turns[-1], *turns), turns):
                if (
                    turn.run is found.tenant
                    and earlier.run is not turn.run
                    and (gradients in earlier.hold and settings["microbatches"] == 1)
                ):
                    yield (
                        f"{turn.name} is planned to drop {gradients} before it starts. To add to "
                        "them, set microbatches = 2."
                    )
            if settings["pp"] > 1:
                yield f"{name} is taken at its fullest stage. Another may hold or move more."

    def _log_notes(self) -> Iterator[str]:
        if self._log and self._log.other_timers:
            listed = ", ".join(self._log.other_timers[:5])
            yield f"the log has timers that name no phase, and are left out: {listed}."
        if self._log and self._log.untimed_seconds < -0.01 * self._log.step_seconds:
            yield "the phases add up to more than the step, so some of their timers overlap."


def _tenant_dict(found: Planned) -> dict[str, Any]:
    plan = found.plan
    return {
        "name": found.tenant.name,
        "kind": found.tenant.kind,
        "model": plan._run.model.name,
        "dims": plan.dims,
        "settings": plan.settings,
        "peak_bytes": found.peak_bytes,
        "parts": {part.name: size for part, size in found.parts.items()},
    }
