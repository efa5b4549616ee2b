"""`phases`: whether tenants fit when they take turns on one device."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from liverange.commands.options.shared import BudgetOptions
from liverange.commands.phases.file import PhaseFile, parse_bandwidth, read_phase_file
from liverange.commands.phases.memory import PhaseMemory
from liverange.commands.phases.step import PhaseCycle
from liverange.commands.phases.step_log import read_step_log
from liverange.commands.phases.tenants import PlannedTenant, plan_tenant
from liverange.jobs.devices import Budget
from liverange.results.phases import PhasePlan
from liverange.support.errors import UsageError
from liverange.support.files import PathLike
from liverange.support.option_kinds import Kind
from liverange.support.options import option, taking


@dataclass(frozen=True, kw_only=True)
class PhaseOptions(BudgetOptions):
    topic = "Timing"

    file: PathLike | Mapping[str, Any] = field(kw_only=False)
    log: PathLike | None = option(
        None, Kind(metavar="FILE"), "Times of real steps: JSON Lines, JSON or CSV."
    )
    bandwidth: int | str | None = option(
        None, Kind(metavar="RATE"), "Between host and device, such as 25GB/s."
    )


@taking(PhaseOptions)
def phases(options: PhaseOptions) -> PhasePlan:
    """Device and host memory through one step of an engine and a trainer that share a device.

    `file` is a TOML file of tenants and phases, or a dict of the same form. `log` is a log of real
    steps, which gives the times. The other keywords take the place of the file's.
    """
    if not isinstance(log := options.log, str | os.PathLike | None):
        raise UsageError(f"a {type(log).__name__} is no log. Give the path of its file.")
    stated = _overridden(read_phase_file(options.file), options.found_budget, options.bandwidth)
    timers = {spec.name: spec.timers for spec in stated.phases}
    steps = None if log is None else read_step_log(log, list(timers), timers)
    owners_first = sorted(stated.tenants.values(), key=lambda tenant: bool(tenant.shares))
    found = {tenant.name: plan_tenant(stated, tenant, stated.budget) for tenant in owners_first}
    plans = {name: found[name] for name in stated.tenants}
    memory = PhaseMemory(plans, bool(stated.unified))
    fitted = {name: _within_its_room(stated, memory, own) for name, own in plans.items()}
    return PhaseCycle(stated, replace(memory, tenants=fitted), steps).result()


def _overridden(file: PhaseFile, budget: Budget | None, bandwidth: int | str | None) -> PhaseFile:
    if bandwidth is not None:
        file = replace(file, bandwidth=parse_bandwidth(bandwidth))
    if budget is not None:  # What the file says of unified memory is about its own device.
        file = replace(file, budget=budget, unified=None if budget.device else _is_unified(file))
    return replace(file, unified=_is_unified(file))


def _is_unified(file: PhaseFile) -> bool:
    if file.unified is not None:
        return file.unified
    return bool(file.budget and file.budget.device and file.budget.device.unified)


def _within_its_room(file: PhaseFile, memory: PhaseMemory, found: PlannedTenant) -> PlannedTenant:
    """A trainer that recomputes just enough to fit must fit beside what the others hold."""
    if found.plan.settings.get("recompute") != "auto" or file.budget is None:
        return found
    plan = found.plan
    phases = [memory.phase(spec) for spec in file.phases if spec.run is found.tenant]
    beside = (phase.required_bytes - (plan.required_bytes or 0) for phase in phases)
    if not (others := max(beside, default=0)):
        return found
    process = {"allocator": plan.allocator, "overhead": plan.overhead_bytes}
    return plan_tenant(file, found.tenant, Budget(max(file.budget.size - others, 0)), **process)
