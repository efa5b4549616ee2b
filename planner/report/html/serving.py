"""The page of `serve`."""

from collections.abc import Sequence

from liverange.analysis.usage import Usage
from liverange.ir.dims import minimum, symbol
from liverange.ir.tensors import Role
from liverange.ir.units import format_size
from liverange.report import text
from liverange.report.html import plan as common
from liverange.report.html.page import Json, Page, Section
from liverange.report.html.runs import run_json
from liverange.report.html.sizes import Sizes
from liverange.report.html.transformer import lasting_notes, limit_context
from liverange.results.plan import with_numbers
from liverange.results.serving import PrecisionRow, ServingPlan

_POOL_MOVES = (
    "The pool takes what the activations leave, and here those change with batch and seq. "
    "So the page has no sliders."
)


def serving_page(asked: ServingPlan) -> Page:
    plan, start = with_numbers(asked)
    sizes = _sizes(plan, start)
    stages = [_stage_json(plan, index, sizes) for index in range(len(plan.basis.usages))]
    views = {**_precisions_json(plan, sizes), **_frontier_json(plan), **_pool_json(plan, sizes)}
    data = common.plan_json(plan, sizes, stages, common.largest_remark(asked))
    if plan.settings["kernels"] == "vllm" or plan.basis.has_windows:
        data["caveats"].append(
            f"The notes are for {text.dims_text(sizes.free)}. Planning at these values may add "
            "others, on sliding windows or on vLLM's limits."
        )
    return Page(
        "serve",
        plan.basis.name,
        f"{plan.parameters:,} parameters",
        assumptions=common.assumptions(plan, plan.basis.described),
        notes=lasting_notes(plan, sizes),
        sections=[
            *_budget_sections(plan),
            *([Section("Pipeline stages", view="stages")] if len(stages) > 1 else []),
            Section("Memory over the worst prefill step", view="timeline"),
            common.TREEMAP,
            *common.sweep_section(asked, sizes),
            common.TENSORS,
        ],
        data={**views, **data},
    )


def _sizes(plan: ServingPlan, start: dict[str, int]) -> Sizes:
    bindings = [usage.binding for usage in dict.fromkeys((*plan.basis.needs, *plan.basis.usages))]
    held = {name for binding in bindings for name in binding.values} - {"batch", "seq"}
    sizes = Sizes(bindings, start, held=held)
    pooled = (usage.lifetimes.graph.symbols for usage in plan.basis.usages)
    if plan.settings["utilization"] and any(
        {"batch", "seq"} & symbols.keys() for symbols in pooled
    ):
        sizes.frozen = _POOL_MOVES
    limit_context(sizes, plan)
    if sizes.sliders and "new_tokens" in bindings[0].values:
        room = symbol("seq") - symbol("new_tokens")
        sizes.require([minimum(room, 0)], "seq counts the new tokens too, so it cannot be fewer")
    return sizes


def _stage_json(plan: ServingPlan, stage: int, sizes: Sizes) -> Json:
    lifetimes, capacity = plan.basis.usages[stage].lifetimes, plan.kv_capacity_tokens
    cache = common.role_total(plan.basis.needs[stage].lifetimes, sizes, Role.KV_CACHE)
    per_token = f"{format_size(plan.kv_bytes_per_token)} a token"
    decoding = "the peak of a step of one token for each sequence"
    room = None if capacity is None or plan.settings["utilization"] else f"{capacity:,} tokens"
    needed = common.figure("kv_needed_bytes", "These sequences' cache", cache, per_token)
    figures = [
        *([needed] if plan.kv_bytes_per_token else []),
        *common.planned_figure("kv_capacity_tokens", "Room for", room, "beside these activations"),
        *common.planned_figure("decode_peak_bytes", "Decoding", plan.decode_peak_bytes, decoding),
    ]
    return run_json(lifetimes, sizes) | {"figures": figures}


def _pool_json(plan: ServingPlan, sizes: Sizes) -> Json:
    """A pool fills its share whatever is asked, so the verdict is on the cache that it holds."""
    share = plan.settings["utilization"]
    if not share or plan.basis.budget is None:
        return {}

    def cache(usage: Usage) -> int:
        return common.role_total(usage.lifetimes, sizes, Role.KV_CACHE)

    holds = (
        f"{plan.kv_capacity_tokens:,} tokens, at {share:g} of {text.budget_text(plan.basis.budget)}"
    )
    stages = [(cache(need), cache(pool)) for need, pool in zip(plan.basis.needs, plan.basis.usages)]
    return {"pool": {"text": f"The pool holds {holds}.", "stages": stages}}


def _budget_sections(plan: ServingPlan) -> list[Section]:
    if plan.basis.budget is None:
        lead = "Add --device or --budget for a bar for each precision, and the longest sequences."
        return [Section("What fits", lead)]
    marked = "The longest that fit at each power of two, and a ring at the batch and seq above."
    frontier = Section("Batch against sequence length", marked, view="frontier")
    lead = "The fullest device's peak, with a cache for exactly these sequences."
    return [
        Section("By precision", lead, view="precisions"),
        *([frontier] if plan.frontier else []),
    ]


def _precisions_json(plan: ServingPlan, sizes: Sizes) -> Json:
    allowance = plan.basis.allowance
    if allowance is None or plan.basis.budget is None:
        return {}
    limit = text.budget_text(plan.basis.budget)
    if allowance != plan.basis.budget.size:
        limit = f"the share for tensors ({format_size(allowance)})"
    rows = [_precision_json(plan, *row, sizes) for row in plan.basis.precisions()]
    return {"precisions": {"rows": rows, "limit": {"bytes": str(allowance), "text": limit}}}


def _precision_json(
    plan: ServingPlan, row: PrecisionRow, needs: Sequence[Usage], sizes: Sizes
) -> Json:
    is_own = row.weights == plan.settings["weights"]
    stages = [
        {
            "weights": common.role_total(lifetimes, sizes, Role.WEIGHT),
            "cache": common.role_total(lifetimes, sizes, Role.KV_CACHE),
            "peak": sizes.highest(term.size for term in lifetimes.peak_terms),
        }
        for lifetimes in (usage.lifetimes for usage in needs)
    ]
    return {"name": row.weights, "own": is_own, "fits": row.fits, "stages": stages}


def _frontier_json(plan: ServingPlan) -> Json:
    points = [(point.batch, point.max_seq, point.max_seq_chunked) for point in plan.frontier]
    here = {name: str(plan.dims[name]) for name in ("batch", "seq")}
    context = plan.basis.context and plan.basis.context.tokens
    return {
        "frontier": {"points": points, "chunk": plan.frontier_chunk, "context": context, **here}
    }
