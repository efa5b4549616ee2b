"""From tensors to what a process needs, and whether that fits, in the words of all reports."""

from typing import NamedTuple

from liverange.report import text
from liverange.results.plan import Plan
from liverange.results.serving import ServingPlan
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
    footprint, limit = plan.basis.footprint, plan.basis.limit
    overhead, required = limit.overhead, footprint.required
    if required is None or not (limit.allocator.is_replayed or overhead.size):
        return []
    process, rungs = footprint.fullest, []
    if limit.allocator.is_replayed:
        adds = f"the {limit.allocator.name} allocator adds {process.reserved_adds}"
        rungs.append(Rung("reserved_bytes", "Reserved", process.reserved, adds))
    if process.touched is not None:
        rungs.append(Rung("touched_bytes", "Touched", process.touched, "its pages that are used"))
    if footprint.allowance:
        why = f"for {process.allowance_is}"
        rungs.append(Rung("allowance_bytes", "Allowance", footprint.allowance, why))
    meaning = "the least memory on which it runs"
    if overhead.size:
        meaning += f", with {format_size(overhead.size)} for {overhead.what}"
    return [*rungs, Rung("required_bytes", "Required", required, meaning)]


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
    return words.format(pool=pool, size=format_size(plan.kv_needed_bytes))


def verdict_text(plan: Plan) -> str:
    limit, verdict = plan.basis.limit, plan.verdict
    if limit.budget is None:
        return ""
    where = text.budget_text(limit.budget)
    if isinstance(plan, ServingPlan) and (pool := pool_sentence(plan)):
        return _pool_verdict(plan, pool)
    if plan.max and plan.max.value == 0 and not plan.max.is_certain:
        return f"No {plan.max.name} was found that fits in {where}."
    if plan.max and plan.max.value == 0:
        return f"No {plan.max.name} that the model allows fits in {where}."
    match verdict.reason:
        case "fits":
            return WORDS["fits"].format(where=where, spare=format_size(verdict.spare))
        case "over":
            over = qualified(plan, -(verdict.spare or 0))
            return WORDS["over"].format(where=where, over=over) + _cause(plan)
        case "worst-case-over":
            over = format_size(-(verdict.spare or 0))
            return WORDS["worst_case"].format(where=where, over=over) + _cause(plan)
        case "never":
            return _never_fits(plan, where)
        case "refused":
            return f"Does not fit in {where}: {' Also, '.join(verdict.causes)}"
        case "doubted":
            return f"Whether it fits in {where} is not known: {verdict.causes[0]}"
    return WORDS["no_peak"].format(where=where)


def _never_fits(plan: Plan, where: str) -> str:
    if isinstance(plan, TrainingPlan):
        state = "parameters, gradients and optimizer state"
        return f"Does not fit in {where} at any size: {state} alone are larger."
    if (plan.weight_bytes or 0) > plan.basis.limit.for_tensors:
        return f"Does not fit in {where}: the weights alone are larger."
    return f"Does not fit in {where}: at any size it is larger."


def _cause(plan: Plan) -> str:
    """Where the tensors themselves would fit."""
    limit, footprint, peak = plan.basis.limit, plan.basis.footprint, plan.peak_bytes or 0
    if peak > (plan.budget_bytes or 0):
        return ""
    if peak > limit.for_tensors:
        return f" The tensors would fit, but not with {limit.overhead.what}."
    cause = f" The tensors would fit, but {footprint.fullest.failure}."
    if footprint.cure is None:
        return cause
    setting, required = footprint.cure
    return f"{cause} With {setting} it fits, in {format_size(required)}."
