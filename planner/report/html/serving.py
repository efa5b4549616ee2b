"""The page of `serve`."""

from liverange.analysis.usage import Usage
from liverange.ir.dims import minimum, symbol
from liverange.ir.tensors import Role
from liverange.report import text
from liverange.report.html import plan as common
from liverange.report.html.page import Json, Page, Section
from liverange.report.html.runs import run_json
from liverange.report.html.sizes import Sizes
from liverange.report.html.start import dims_at, start_values
from liverange.report.html.transformer import lasting_notes, limit_context, usual_sizes
from liverange.report.serving import settings_text
from liverange.scenarios.serving_plan import PrecisionRow, ServingPlan
from liverange.units import format_size

_POOL_MOVES = (
    "The pool takes what the activations leave, and here those change with batch and seq. "
    "So the page has no sliders."
)


def serving_page(asked: ServingPlan) -> Page:
    run, open_binding = asked._run, asked._needs[0].binding
    start = start_values(open_binding, usual_sizes(run.model) | common.swept(asked))
    plan = run.plan_at(dims_at(open_binding, start)) if start else asked
    sizes = _sizes(plan, start)
    stages = [_stage_json(plan, index, sizes) for index in range(len(plan._usages))]
    views = {**_precisions_json(plan, sizes), **_frontier_json(plan), **_pool_json(plan, sizes)}
    data = common.plan_json(plan, sizes, stages, common.largest_remark(asked))
    if run.setup.kernels == "vllm" or any(run.model.windows):
        data["caveats"].append(
            f"The notes are for {text.dims_text(sizes.free)}. Planning at these values may add "
            "others, on sliding windows or on vLLM's limits."
        )
    return Page(
        "serve",
        plan.graph.name,
        f"{plan.parameters:,} parameters",
        assumptions=common.assumptions(plan, settings_text(plan)),
        notes=lasting_notes(plan, sizes, run.model),
        sections=[
            *_budget_sections(plan),
            *([Section("Pipeline stages", view="stages")] if len(stages) > 1 else []),
            Section("Memory over the worst prefill step", view="timeline"),
            common.TREEMAP,
            *common.sweep_section(asked, sizes),
            common.TENSORS,
        ],
        data={**views, **data, "overhead": str(plan.overhead_bytes)},
    )


def _sizes(plan: ServingPlan, start: dict[str, int]) -> Sizes:
    bindings = [usage.binding for usage in dict.fromkeys((*plan._needs, *plan._usages))]
    held = {name for binding in bindings for name in binding.values} - {"batch", "seq"}
    sizes = Sizes(bindings, start, held=held)
    pooled = (usage.lifetimes.graph.symbols for usage in plan._usages)
    if plan._run.setup.utilization and any({"batch", "seq"} & symbols.keys() for symbols in pooled):
        sizes.frozen = _POOL_MOVES
    limit_context(sizes, plan._run.model)
    if sizes.sliders and "new_tokens" in bindings[0].values:
        room = symbol("seq") - symbol("new_tokens")
        sizes.require([minimum(room, 0)], "seq counts the new tokens too, so it cannot be fewer")
    return sizes


def _stage_json(plan: ServingPlan, stage: int, sizes: Sizes) -> Json:
    lifetimes, capacity = plan._usages[stage].lifetimes, plan.kv_capacity_tokens
    cache = common.role_total(plan._needs[stage].lifetimes, sizes, Role.KV_CACHE)
    per_token = f"{format_size(plan.kv_bytes_per_token)} a token"
    decoding = "the peak of a step of one token for each sequence"
    room = None if capacity is None or plan._run.setup.utilization else f"{capacity:,} tokens"
    overhead = "CUDA libraries and NCCL; no part of the peak"
    figures = [
        common.figure("kv_needed_bytes", "These sequences' cache", cache, per_token),
        *common.planned_figure("kv_capacity_tokens", "Room for", room, "beside these activations"),
        *common.planned_figure("decode_peak_bytes", "Decoding", plan.decode_peak_bytes, decoding),
        common.figure("overhead_bytes", "Overhead", sizes.of(plan.overhead_bytes), overhead),
    ]
    return run_json(lifetimes, sizes) | {"figures": figures[not plan.kv_bytes_per_token :]}


def _pool_json(plan: ServingPlan, sizes: Sizes) -> Json:
    """A pool fills its share whatever is asked, so the verdict is on the cache that it holds."""
    share = plan._run.setup.utilization
    if not share or plan._budget is None:
        return {}

    def cache(usage: Usage) -> int:
        return common.role_total(usage.lifetimes, sizes, Role.KV_CACHE)

    holds = f"{plan.kv_capacity_tokens:,} tokens, at {share:g} of {text.budget_text(plan._budget)}"
    stages = [(cache(need), cache(pool)) for need, pool in zip(plan._needs, plan._usages)]
    return {"pool": {"text": f"The pool holds {holds}.", "stages": stages}}


def _budget_sections(plan: ServingPlan) -> list[Section]:
    if plan._budget is None:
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
    allowance = plan._run.allowance
    if allowance is None or plan._budget is None:
        return {}
    limit = text.budget_text(plan._budget)
    if plan._run.setup.utilization:
        limit = f"the share for tensors ({format_size(allowance.size)})"
    rows = [_precision_json(plan, row, sizes) for row in plan.precisions]
    return {"precisions": {"rows": rows, "limit": {"bytes": str(allowance.size), "text": limit}}}


def _precision_json(plan: ServingPlan, row: PrecisionRow, sizes: Sizes) -> Json:
    is_own = row.weights == plan.settings["weights"]
    run = plan._run if is_own else plan._run.with_weights(row.weights)
    dims = {name: plan.dims[name] for name in ("batch", "seq")}
    stages = [
        {
            "weights": common.role_total(lifetimes, sizes, Role.WEIGHT),
            "cache": common.role_total(lifetimes, sizes, Role.KV_CACHE),
            "peak": sizes.highest(term.size for term in lifetimes.peak_terms),
        }
        for lifetimes in (analyzer.unchecked(dims).lifetimes for analyzer in run.analyzers)
    ]
    return {"name": row.weights, "own": is_own, "stages": stages}


def _frontier_json(plan: ServingPlan) -> Json:
    points = [(point.batch, point.max_seq, point.max_seq_chunked) for point in plan.frontier]
    here = {name: str(plan.dims[name]) for name in ("batch", "seq")}
    context = plan._run.model.context
    return {
        "frontier": {"points": points, "chunk": plan.frontier_chunk, "context": context, **here}
    }
