"""From tensors to what a process needs, and whether that fits, in the words of all reports."""

from typing import NamedTuple

from liverange.report import text
from liverange.results.plan import Plan
from liverange.results.serving import POOL_ERROR, ServingPlan
from liverange.results.training import TrainingPlan
from liverange.support.units import format_size

QUALIFIERS = {"exact": "", "upper_bound": "at most ", "lower_bound": "at least "}
WORDS = {
    "fits": "Fits in {where}, with {spare} to spare.",
    "over": "Does not fit in {where}: {over} over.",
    "worst_case": "May not fit in {where}: the worst case is {over} over.",
    "no_peak": "Whether it fits in {where} is not known, since the peak is not.",
    "for_cpu": "Whether it fits in {where} is not known, since this plan is for a CPU.",
    "pool_fits": "{pool} These sequences take {size}, and fit.",
    "pool_over": "{pool} These sequences take {size}, and do not fit.",
    # A page's sliders resize a plan. They cannot replay an allocator, or make a choice again.
    "unplanned": "The tensors leave {spare} of {where}. Plan at these values to see if it runs.",
    "revisable": "As it was planned, this is {over} over {where}. Planning again may fit.",
    "beyond": "Does not fit in {where}: {over} over as planned, and no new plan can fit.",
}
"""Every report says it so. A page's script fills in the same sentences."""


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


def fit_sentence(size: int, room: int, where: str) -> str:
    gap = format_size(abs(room - size))
    return WORDS["fits" if size <= room else "over"].format(where=where, spare=gap, over=gap)


def pool_sentence(plan: Plan) -> str:
    """What a pool holds, if there is one of a known size."""
    if not (isinstance(plan, ServingPlan) and plan.basis.has_pool and plan.basis.budget):
        return ""
    if plan.fits is None:
        return ""
    tokens, where = plan.kv_capacity_tokens, text.budget_text(plan.basis.budget)
    share = plan.settings["utilization"]
    return "" if tokens is None else f"The pool holds {tokens:,} tokens, at {share:g} of {where}."


def _pool_verdict(plan: ServingPlan, pool: str) -> str:
    if not plan.kv_capacity_tokens:
        return f"{pool} Weights, activations and overhead leave no room for a cache."
    if plan.kv_needed_bytes is None:
        return pool
    words = WORDS["pool_fits" if plan.fits else "pool_over"]
    narrow = f" That is narrow: real pools have been up to {POOL_ERROR:.0%} smaller."
    is_narrow = bool(plan.fits) and plan.basis.has_narrow_pool
    return words.format(pool=pool, size=format_size(plan.kv_needed_bytes)) + narrow * is_narrow


def verdict_text(plan: Plan) -> str:
    room, footprint = plan.basis.room, plan.basis.footprint
    if room.budget is None:
        return ""
    where = text.budget_text(room.budget)
    if isinstance(plan, ServingPlan) and (pool := pool_sentence(plan)):
        return _pool_verdict(plan, pool)
    if isinstance(plan, TrainingPlan) and footprint is None and plan.fits is False:
        state = "parameters, gradients and optimizer state"
        return f"Does not fit in {where} at any size: {state} alone are larger."
    if plan.max and plan.max.value == 0 and not plan.max.is_certain:
        return f"No {plan.max.name} was found that fits in {where}."
    if plan.max and plan.max.value == 0:
        return f"No {plan.max.name} that the model allows fits in {where}."
    if footprint is None:
        if plan.fits is False:
            least = "the weights alone are" if (plan.weight_bytes or 0) > room.for_tensors else ""
            return f"Does not fit in {where}: {least or 'at any size it is'} larger."
        return WORDS["no_peak"].format(where=where)
    needed = footprint.required if room.judges_process else plan.peak_bytes or 0
    spare = room.budget.size - needed
    if plan.fits:
        return WORDS["fits"].format(where=where, spare=format_size(spare)) + _narrowness(plan)
    if plan.fits is None:
        return WORDS["no_peak" if room.vouches else "for_cpu"].format(where=where)
    if plan.accuracy == "upper_bound":
        return WORDS["worst_case"].format(where=where, over=format_size(-spare)) + _cause(plan)
    return WORDS["over"].format(where=where, over=qualified(plan, -spare)) + _cause(plan)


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
