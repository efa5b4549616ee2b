"""The page of `serve`."""

from collections.abc import Sequence

from liverange.analysis.usage import Usage
from liverange.ir.symbolic.dims import minimum, symbol
from liverange.ir.tensors import Role
from liverange.jobs.devices import Budget
from liverange.report import text
from liverange.report.html import plan as common
from liverange.report.html.page import Json, Live, Page, Section, Table, slow
from liverange.report.html.remedy import remedy_sections
from liverange.report.html.runs import run_json
from liverange.report.html.sizes import Sizes
from liverange.report.html.transformer import lasting_notes, limit_context
from liverange.report.serving import SWEPT, length_text
from liverange.report.verdict import pool_sentence
from liverange.results.plan import with_numbers
from liverange.results.serving import PrecisionRow, ServingPlan
from liverange.support.units import format_size

_PRECISIONS, _FRONTIER = "By precision", "Batch against sequence length"
_POOL_MOVES = (
    "The pool takes what the activations leave, and here those change with batch and seq. "
    "So the page has no sliders."
)


def serving_page(asked: ServingPlan, live: Live = None) -> Page:
    (plan, start), is_live = with_numbers(asked), bool(live)
    sizes = _sizes(plan, start, is_live)
    stages = [_stage_json(plan, index, sizes) for index in range(len(plan.basis.usages))]
    runs = common.runs_json(plan, sizes, stages, live)
    notes = (
        f"The notes are for {text.dims_text(sizes.free)}. Planning at these values may add "
        "others, on sliding windows or on vLLM's limits."
    )
    has_notes = plan.settings["kernels"] == "vllm" or plan.basis.has_windows
    kept, remark = [common.Kept(notes)] * has_notes, common.largest_remark(asked)
    lifetimes = [usage.lifetimes for usage in plan.basis.usages]
    return Page(
        "serve",
        plan.basis.name,
        f"{plan.parameters:,} parameters",
        assumptions=common.assumptions(plan, plan.basis.described),
        notes=lasting_notes(plan, sizes),
        sections=[
            *remedy_sections(asked, sizes),
            *_budget_sections(plan, sizes),
            *([Section("Pipeline stages", view="stages")] if len(stages) > 1 else []),
            Section("Memory over the worst prefill step", view="timeline"),
            common.TREEMAP,
            *common.sweep_section(asked, sizes, SWEPT),
            *([] if is_live else [common.TENSORS]),
        ],
        data=runs
        | common.plan_json(plan, sizes, remark, kept, lifetimes)
        | _pool_json(plan, sizes),
        sizes=sizes.to_json,
    )


def _sizes(plan: ServingPlan, start: dict[str, int], is_live: bool) -> Sizes:
    bindings = [usage.binding for usage in dict.fromkeys((*plan.basis.needs, *plan.basis.usages))]
    held = {name for binding in bindings for name in binding.values} - {"batch", "seq"}
    sizes = Sizes(bindings, start, held=held, is_live=is_live)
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
    if not (holds := pool_sentence(plan)):
        return {}

    def cache(usage: Usage) -> int:
        return common.role_total(usage.lifetimes, sizes, Role.KV_CACHE)

    stages = [(cache(need), cache(pool)) for need, pool in zip(plan.basis.needs, plan.basis.usages)]
    return {"pool": {"text": holds, "stages": stages}}


def _budget_sections(plan: ServingPlan, sizes: Sizes) -> list[Section]:
    if plan.basis.graph.traced:  # It has one format of weights, and no frontier.
        return []
    if (budget := plan.basis.budget) is None:
        lead = "Add --device or --budget for a bar for each precision, and the longest sequences."
        return [Section("What fits", lead)]
    return [
        *slow(
            _PRECISIONS,
            lambda: [_precisions(plan, budget, sizes), _limits(plan, sizes)],
            sizes.is_live,
        ),
        *slow(_FRONTIER, lambda: [_frontier(plan)], sizes.is_live),
    ]


def _precisions(plan: ServingPlan, budget: Budget, sizes: Sizes) -> Section:
    allowance, limit = plan.basis.allowance or 0, text.budget_text(budget)
    if allowance != budget.size:
        limit = f"the share for tensors ({format_size(allowance)})"
    lead = "The fullest device's peak, with a cache for exactly these sequences."
    if plan.basis.limit.allocator.is_replayed:
        lead += (
            " The allocator needs more than the tensors, so a bar short of the line may not fit."
        )
    rows = [_precision_json(plan, *row, sizes) for row in plan.basis.precisions()]
    data = {"rows": rows, "limit": {"bytes": str(allowance), "text": limit}}
    return Section(_PRECISIONS, lead, view="precisions", data={"precisions": data})


def _precision_json(
    plan: ServingPlan, row: PrecisionRow, needs: Sequence[Usage], sizes: Sizes
) -> Json:
    is_own = row.weights == plan.settings["weights"]
    stages = [
        {
            "weights": common.role_total(lifetimes, sizes, Role.WEIGHT),
            "cache": common.role_total(lifetimes, sizes, Role.KV_CACHE),
            "peak": common.peak_of(lifetimes, sizes),
        }
        for lifetimes in (usage.lifetimes for usage in needs)
    ]
    return {"name": row.weights, "own": is_own, "fits": row.fits, "stages": stages}


def _limits(plan: ServingPlan, sizes: Sizes) -> Section:
    def count(value: int | None) -> str:
        return "any" if value is None else f"{value:,}" if value else "none"

    has_pool, (batch, seq) = plan.basis.has_pool, (plan.dims[name] for name in ("batch", "seq"))
    head = ["Weights", f"Largest batch at seq={seq}", f"Longest seq at batch={batch}"]
    rows = [
        [
            row.weights,
            count(row.max_batch),
            _length(plan, row.max_seq),
            *([count(row.kv_capacity_tokens or 0)] if has_pool else []),
        ]
        for row in plan.precisions
    ]
    table = Table([*head, *["Tokens in the pool"] * has_pool], "<>>>", rows)
    lead = _past_context(plan) if any("*" in row[2] for row in rows) else ""
    return Section("The most that fits in each format", lead, table=table, fixed=sizes.fixed_note)


def _length(plan: ServingPlan, tokens: int | None) -> str:
    return "none" if tokens == 0 else length_text(plan, tokens)


def _past_context(plan: ServingPlan) -> str:
    tokens = plan.basis.context.tokens if plan.basis.context else 0
    return f"A * marks a length past the model's own context limit of {tokens:,} tokens."


def _frontier(plan: ServingPlan) -> Section:
    weights = f"{plan.settings['weights']} weights"
    if not plan.frontier:
        others = ", ".join(row.weights for row in plan.precisions if row.max_seq != 0)
        remedy = f" For a frontier, choose other --weights: {others}." if others else ""
        return Section(_FRONTIER, f"With {weights} no sequence fits, even at batch 1.{remedy}")
    points = [(point.batch, point.max_seq, point.max_seq_chunked) for point in plan.frontier]
    data = {
        "points": points,
        "lengths": [[_length(plan, tokens) for tokens in point[1:]] for point in points],
        "past_context": _past_context(plan),
        "chunk": plan.frontier_chunk,
        "context": plan.basis.context and plan.basis.context.tokens,
        **{name: str(plan.dims[name]) for name in ("batch", "seq")},
    }
    lead = f"With {weights}: the longest that fit at each power of two. The ring is this plan."
    return Section(_FRONTIER, lead, view="frontier", data={"frontier": data})
