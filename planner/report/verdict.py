"""From tensors to what a process needs, and whether that fits, in the words of all reports."""

from typing import NamedTuple

from liverange.ir.units import format_size
from liverange.report import text
from liverange.results.plan import Plan

QUALIFIERS = {"exact": "", "upper_bound": "at most ", "lower_bound": "at least "}


class Rung(NamedTuple):
    key: str
    label: str
    size: int
    adds: str


def qualified(plan: Plan, size: int | None) -> str:
    """A figure with "at least" or "at most" where it is a bound."""
    return f"{QUALIFIERS[plan.accuracy]}{format_size(size)}"


def ladder(plan: Plan) -> list[Rung]:
    """The figures above the peak, each with what it adds. None, if nothing is added."""
    footprint, room = plan.basis.footprint, plan.basis.room
    if footprint is None or (room.allocator == "none" and not room.overhead):
        return []
    process, rungs = footprint.fullest, []
    if room.allocator != "none":
        adds = f"the {room.allocator} allocator adds {process.reserved_adds}"
        rungs.append(Rung("reserved_bytes", "Reserved", process.reserved, adds))
    if process.touched is not None:
        rungs.append(Rung("touched_bytes", "Touched", process.touched, "its pages that are used"))
    overhead = f"{format_size(room.overhead)} for {room.overhead_is}" if room.overhead else ""
    parts = " and ".join(filter(None, (process.least_adds, overhead)))
    return [*rungs, Rung("required_bytes", "Required", footprint.required, f"with {parts}")]


def ladder_rows(plan: Plan) -> list[tuple[str, str, str]]:
    return [(rung.label, qualified(plan, rung.size), rung.adds) for rung in ladder(plan)]


def verdict_text(plan: Plan) -> str:
    room, footprint = plan.basis.room, plan.basis.footprint
    if room.budget is None:
        return ""
    where = text.budget_text(room.budget)
    if plan.max and plan.max.value == 0 and not plan.max.is_certain:
        return f"No {plan.max.name} was found that fits in {where}."
    if plan.max and plan.max.value == 0:
        return f"No {plan.max.name} that the model allows fits in {where}."
    if footprint is None:
        if plan.fits is False:
            least = "the weights alone are" if (plan.weight_bytes or 0) > room.for_tensors else ""
            return f"Does not fit in {where}: {least or 'at any size it is'} larger."
        return f"Whether it fits in {where} is not known, since the peak is not."
    needed = footprint.required if room.judges_process else plan.peak_bytes or 0
    spare = room.budget.size - needed
    if plan.fits:
        return f"Fits in {where}, with {format_size(spare)} to spare.{_narrowness(plan)}"
    if plan.fits is None:
        why = "the peak is not" if room.vouches else "this plan is for a CPU"
        return f"Whether it fits in {where} is not known, since {why}."
    if plan.accuracy == "upper_bound":
        return (
            f"May not fit in {where}: the worst case is {format_size(-spare)} over.{_cause(plan)}"
        )
    return f"Does not fit in {where}: {qualified(plan, -spare)} over.{_cause(plan)}"


def _narrowness(plan: Plan) -> str:
    footprint = plan.basis.footprint
    if not (footprint and plan.basis.room.judges_process and footprint.is_narrow):
        return ""
    return f" That is narrow: real jobs have needed up to {footprint.fullest.error:.0%} more."


def _cause(plan: Plan) -> str:
    """Where the tensors themselves would fit."""
    room, footprint, peak = plan.basis.room, plan.basis.footprint, plan.peak_bytes or 0
    if not (footprint and room.budget) or peak > room.budget.size:
        return ""
    if peak > room.for_tensors:
        return f" The tensors would fit, but not with {room.overhead_is}."
    cause = f" The tensors would fit, but {footprint.fullest.failure}."
    if footprint.cure is None:
        return cause
    setting, required = footprint.cure
    return f"{cause} With {setting} it fits, in {format_size(required)}."
