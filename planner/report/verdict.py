"""What a process needs beyond its tensors, and whether that fits, in the words of all reports."""

from liverange.jobs.verdict import Demand, Verdict, judge
from liverange.report.document import Bytes, Figure, Mark
from liverange.report.words import QUALIFIERS, budget_text
from liverange.results.plan import Plan
from liverange.results.plan_parts import Largest
from liverange.results.serving import ServingPlan
from liverange.results.training import TrainingPlan
from liverange.support.units import format_size


def qualified(plan: Plan, size: int | None) -> Bytes:
    """A figure with "at least" or "at most" where it is a bound."""
    return Bytes(size, "" if size is None else QUALIFIERS[plan.accuracy])


def process_figures(plan: Plan) -> list[Figure]:
    """The rows from the peak up to Required. There are none if a process adds nothing."""
    allocator, overhead, required = plan.limit.allocator, plan.limit.overhead, plan.required_bytes
    if required is None or not (allocator.is_replayed or overhead.size):
        return []
    process, rows = plan.footprint.fullest, []
    if allocator.is_replayed and not process.parts():
        note = f"the {allocator.name} allocator adds {process.reserved_adds}"
        if process.touched is not None or process.reserved < (plan.peak_bytes or 0):
            note = f"held by the {allocator.name} allocator, without the weights"
        elif process.workload:
            note += f", {process.workload}"
        elif process.reserved > required:
            note += "; it frees some when memory is short"
        rows.append(("reserved_bytes", "Reserved", process.reserved, note))
    if process.touched is not None:
        note = f"its pages that are used {process.workload}"
        rows.append(("touched_bytes", "Touched", process.touched, note))
    if allowance := plan.allowance_bytes:
        rows.append(
            (
                "allowance_bytes",
                "Allowance",
                allowance,
                f"for {plan.footprint.neediest.allowance_is}",
            )
        )
    note = "the least that it runs in"
    if overhead.size:
        note += f", with {format_size(overhead.size)} for {overhead.what}"
    rows.append(("required_bytes", "Required", required, note))
    return [Figure(key, label, qualified(plan, size), note) for key, label, size, note in rows]


def worded(verdict: Verdict, where: str, gap: str = "") -> Mark:
    """A verdict as a sentence. `gap` stands in for how much is spare or over."""
    gap = gap or format_size(abs(verdict.spare or 0))
    match verdict.reason:
        case "fits":
            text = f"Fits in {where}, with {gap} to spare."
        case "over":
            text = f"Does not fit in {where}: {QUALIFIERS[verdict.demand.accuracy]}{gap} over."
        case "worst-case-over":
            text = f"May not fit in {where}: the worst case is {gap} over."
        case "refused":
            text = f"Does not fit in {where}: {' Also, '.join(verdict.causes)}"
        case "doubted":
            text = f"Whether it fits in {where} is not known: {verdict.causes[0]}"
        case _:
            text = f"Whether it fits in {where} is not known, since the peak is not."
    return Mark(verdict.fits, text)


def size_verdict(size: int, limit: int, where: str) -> Mark:
    return worded(judge(Demand(size), limit), where)


def plan_verdicts(plan: Plan) -> list[Mark]:
    """There is none without a budget, or where only the rows of a sweep have figures."""
    if plan.budget is None or (plan.sweep and plan.peak_bytes is None and plan.fits is None):
        return []
    return [_verdict(plan)]


def where_text(plan: Plan) -> str:
    """The limit, and the code that the verdict speaks of. A bare target stands in the heading."""
    where = budget_text(plan.budget) if plan.budget else ""
    return (
        where if plan.runs_under == f"target {plan.target}" else f"{where} under {plan.runs_under}"
    )


def second_opinion_text(plan: Plan) -> str:
    if (other := plan.second_opinion) is None:
        return ""
    outcome, size = "fits" if other.fits else "does not fit", format_size(other.required_bytes)
    return f"Under {other.runs_under} ({other.options}) it {outcome}: it requires {size}."


def _verdict(plan: Plan) -> Mark:
    where = where_text(plan)
    if isinstance(plan, ServingPlan) and (pool := _pool_verdict(plan)):
        return Mark(plan.fits, pool)
    if plan.max and plan.max.value == 0:
        which = "that the model allows fits" if plan.max.is_certain else "was found that fits"
        return Mark(plan.fits, f"No {plan.max.name} {which} in {where}.")
    if plan.verdict.reason == "never":
        return Mark(plan.fits, _never_fits(plan, where))
    reason = _cause(plan) if plan.verdict.reason in ("over", "worst-case-over") else ""
    return worded(plan.verdict, where)._replace(reason=reason)


def _pool_verdict(plan: ServingPlan) -> str:
    """What vLLM's KV cache pool holds, if there is one of a known size."""
    if not plan.has_pool or plan.fits is None or (tokens := plan.kv_capacity_tokens) is None:
        return ""
    share = plan.settings["utilization"]
    part = "in the whole" if share == 1 else f"at {share:g}"
    pool = f"The pool holds {tokens:,} tokens, {part} of {where_text(plan)}."
    if failed := [cause for cause in plan.verdict.causes if cause.code != "pool-too-small"]:
        return f"Does not start: {' Also, '.join(failed)} {pool}"
    if not tokens:
        return f"{pool} Weights, activations and overhead leave no room for a cache."
    if plan.kv_needed_bytes is None:
        return pool if plan.fits else f"{pool} That is too few for one sequence."
    outcome = "fit" if plan.fits else "do not fit"
    return f"{pool} These sequences take {format_size(plan.kv_needed_bytes)}, and {outcome}."


def _never_fits(plan: Plan, where: str) -> str:
    if isinstance(plan, TrainingPlan):
        state = "parameters, gradients and optimizer state"
        return f"Does not fit in {where} at any size: {state} alone are larger."
    if (plan.weight_bytes or 0) > plan.limit.for_tensors:
        return f"Does not fit in {where}: the weights alone are larger."
    return f"Does not fit in {where}: at any size it is larger."


def _cause(plan: Plan) -> str:
    """Why it does not fit, where the tensors themselves would."""
    limit, footprint, peak = plan.limit, plan.footprint, plan.peak_bytes or 0
    if peak > (plan.budget_bytes or 0):
        return ""
    if peak > limit.for_tensors:
        return f"The tensors would fit, but not with {limit.overhead.what}."
    cause = f"The tensors would fit, but {footprint.fullest.failure}."
    if -(plan.verdict.spare or 0) <= (plan.allowance_bytes or 0):
        cause = "It may run, but it leaves less room than the allowance."
    if footprint.cure is None:
        return cause
    setting, required = footprint.cure
    return f"{cause} With {setting} it fits, in {format_size(required)}."


def largest_text(plan: Plan, largest: Largest | None) -> str:
    """The verdict itself says so if no value fits."""
    if largest is None or largest.value == 0:
        return ""
    name, value = largest.name, largest.value
    if value is None and plan.accuracy == "lower_bound":
        return f"The sizes that are known set {name} no limit. The others may."
    if value is None:
        return f"Memory sets {name} no limit."
    if not largest.is_certain:
        return f"The largest {name} that was found is {value:,}."
    hedge = {"exact": "", "lower_bound": "at most ", "upper_bound": "at least "}[plan.accuracy]
    return f"The largest {name} is {hedge}{value:,}."
