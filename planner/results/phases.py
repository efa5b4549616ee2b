"""The result of `phases`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from liverange.jobs.devices import Budget
from liverange.jobs.verdict import Demand, Verdict, judge
from liverange.results.base import FORMAT, Result, as_dict
from liverange.results.plan import Basis, Plan
from liverange.results.serving import ServingPlan
from liverange.results.training import TrainingPlan
from liverange.support.notes import Note

_FIGURES = (
    *("format", "unified", "peak_bytes", "peak_phase", "host_peak_bytes", "resident_bytes"),
    *("required_bytes", "resident_required_bytes"),
    *("budget_bytes", "host_budget_bytes", "fits", "max_utilization", "resident_max_utilization"),
    *("step_seconds", "handoff_seconds", "handoff_share", "untimed_seconds"),
    *("other_timers", "warnings"),
)


@dataclass(frozen=True, slots=True)
class Phase:
    name: str
    run: str | None
    """The tenant that runs, if one does."""
    hold: list[str]
    """The parts of other tenants that stay on the device."""
    device_bytes: int
    host_bytes: int
    """0 where host and device are one memory: `device_bytes` then has all of it."""
    seconds: float | None
    required_bytes: int = 0
    """With the running tenant's allocator, and the overhead of every tenant's process."""
    timers: dict[str, float] = field(default_factory=dict)
    """The seconds of the parts of it that a log times. They lie within its own."""


@dataclass(frozen=True, slots=True)
class Handoff:
    """What happens between two phases. Whatever leaves does so before anything arrives."""

    after: str
    before: str
    to_host: list[str]
    to_device: list[str]
    dropped: list[str]
    allocated: list[str]
    to_host_bytes: int
    to_device_bytes: int
    device_bytes: int
    host_bytes: int
    seconds: float | None


@dataclass(frozen=True, eq=False, kw_only=True)
class ForwardBasis(Basis):
    settings: Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class ForwardPlan(Plan):
    """A `Plan` of one forward pass, with its weights whole."""

    basis: ForwardBasis

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.basis.settings)


class TenantPlan(NamedTuple):
    kind: str
    plan: ServingPlan | TrainingPlan | ForwardPlan
    parts: Mapping[str, int]
    """The bytes of each part that can stay on the device while it does not run."""
    peak_bytes: int
    """Its plan's, but with its weights as they are sharded or shared."""
    shares: str | None
    """The tenant whose weights it runs on."""


class LogCounts(NamedTuple):
    used: int
    incomplete: int
    paused: int


@dataclass(frozen=True)
class PhaseBasis:
    source: str
    budget: Budget | None
    bandwidth: int | None
    log: LogCounts | None
    tenants: Mapping[str, TenantPlan]
    max_utilization: Callable[[bool], dict[str, float | None]]
    """Its argument says whether every tenant stays on the device."""

    @property
    def starved(self) -> dict[str, ServingPlan]:
        """The engines whose pool is too small for their batch."""
        plans = ((name, tenant.plan) for name, tenant in self.tenants.items())
        engines = ((name, plan) for name, plan in plans if isinstance(plan, ServingPlan))
        return {name: plan for name, plan in engines if plan.basis.has_pool and plan.fits is False}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PhasePlan(Result):
    """One step of tenants that take turns. A time is None if nothing gives it."""

    basis: PhaseBasis
    phases: list[Phase]
    handoffs: list[Handoff]
    """The one after each phase. The last leads to the next step's first phase."""
    unified: bool
    resident_bytes: int
    """The peak if no tenant gave up its weights, cache or optimizer state."""
    resident_required_bytes: int
    host_budget_bytes: int | None
    step_seconds: float | None
    handoff_seconds: float | None
    """The phases in which no tenant runs, and without a log the time on the link too."""
    untimed_seconds: float | None
    """From a log: the median of a step's time less its phases'."""
    other_timers: dict[str, float]
    """The seconds of a log's timers that belong to no phase."""
    warnings: list[str]

    @property
    def source(self) -> str:
        return self.basis.source

    @property
    def budget(self) -> Budget | None:
        return self.basis.budget

    @property
    def bandwidth(self) -> int | None:
        return self.basis.bandwidth

    @property
    def log(self) -> LogCounts | None:
        return self.basis.log

    @property
    def tenant_plans(self) -> Mapping[str, TenantPlan]:
        return self.basis.tenants

    @property
    def starved(self) -> dict[str, ServingPlan]:
        return self.basis.starved

    @property
    def format(self) -> int:
        return FORMAT

    @property
    def tenants(self) -> dict[str, Plan]:
        """Each tenant's own plan."""
        return {name: found.plan for name, found in self.basis.tenants.items()}

    @property
    def peak_bytes(self) -> int:
        """A hand-off never holds more on the device than the phases on its two sides."""
        return max(phase.device_bytes for phase in self.phases)

    @property
    def required_bytes(self) -> int:
        """The memory to ask for."""
        return max(phase.required_bytes for phase in self.phases)

    @property
    def peak_phase(self) -> str:
        return max(self.phases, key=lambda phase: phase.device_bytes).name

    @property
    def host_peak_bytes(self) -> int:
        """A hand-off never holds less on the host than the phases on its two sides."""
        return max(handoff.host_bytes for handoff in self.handoffs)

    @property
    def budget_bytes(self) -> int | None:
        return self.basis.budget.size if self.basis.budget else None

    @property
    def verdict(self) -> Verdict:
        """Whether device and host hold every phase, and each engine's pool its batch."""
        refusals = [
            cause.about(name)
            for name, engine in self.basis.starved.items()
            for cause in engine.verdict.causes
        ]
        if judge(Demand(self.host_peak_bytes), self.host_budget_bytes).fits is False:
            refusals.append(Note("host-over", "the host holds too much.", "host_budget"))
        return judge(Demand(self.required_bytes), self.budget_bytes, refusals)

    @property
    def fits(self) -> bool | None:
        return self.verdict.fits

    @cached_property
    def max_utilization(self) -> dict[str, float | None]:
        """For each engine, the largest `utilization` in steps of 0.01 that fits the device."""
        return self.basis.max_utilization(False)

    @cached_property
    def resident_max_utilization(self) -> dict[str, float | None]:
        """The same if no tenant left the device."""
        return self.basis.max_utilization(True)

    @property
    def handoff_share(self) -> float | None:
        step, handoffs = self.step_seconds, self.handoff_seconds
        return handoffs / step if step and handoffs is not None else None

    def to_dict(self) -> dict[str, Any]:
        """The JSON of this step."""
        return {
            **{name: getattr(self, name) for name in _FIGURES},
            "tenants": [_tenant_dict(*pair) for pair in self.basis.tenants.items()],
            "phases": list(map(as_dict, self.phases)),
            "handoffs": list(map(as_dict, self.handoffs)),
            "log": self.basis.log and self.basis.log._asdict(),
        }


def _tenant_dict(name: str, tenant: TenantPlan) -> dict[str, Any]:
    beside_its_plan = tenant.peak_bytes - (tenant.plan.peak_bytes or 0)
    return {
        "name": name,
        "kind": tenant.kind,
        "model": tenant.plan.basis.name,
        "dims": tenant.plan.dims,
        "settings": tenant.plan.settings,
        "peak_bytes": tenant.peak_bytes,
        "required_bytes": (tenant.plan.required_bytes or 0) + beside_its_plan,
        "shares": tenant.shares,
        "parts": dict(tenant.parts),
    }
