"""The report of `serve`."""

from collections.abc import Sequence
from functools import partial

from liverange.report import plan as common
from liverange.report.document import (
    Answer,
    Block,
    Bytes,
    Cell,
    Document,
    Figure,
    Lines,
    Section,
    Table,
    View,
    fit_mark,
)
from liverange.report.growth import growth
from liverange.report.layouts import remedy_section
from liverange.results.serving import PrecisionRow, ServingPlan
from liverange.support.units import format_size

_FRONTIER_COLUMNS = 7
_SWEPT = {"sequences' cache": "kv_needed_bytes", "activations": "activation_peak_bytes"}


def serving_report(plan: ServingPlan) -> Document:
    sections = [remedy_section(plan)] if plan.fits is False else []
    sections.append(common.sweep_section(plan, _SWEPT))
    if plan.budget and not plan.is_traced:  # A trace has one format of weights, and no frontier.
        caption = "The fullest device's peak, with a cache for exactly these sequences."
        if plan.limit.allocator.is_replayed:
            caption += " The allocator needs more, so a bar short of the line may not fit."
        limits = partial(_precisions, plan)
        sections += [
            Section("By precision", lambda: [View("precisions", caption=caption)]),
            Section("The most that fits in each format", limits, is_for_planned_dims=True),
            Section("Batch against sequence length", partial(_frontier, plan)),
        ]
    if plan.settings["pp"] > 1:
        sections.append(Section("Pipeline stages", [View("stages")]))
    sections += [
        common.timeline_section(title="Memory over the worst prefill step"),
        common.treemap_section(tuple if plan.budget else partial(common.at_peak, plan)),
        common.tensors_section(tuple if plan.budget else partial(growth, plan, False)),
    ]
    count = f"{plan.parameters:,} parameters"
    heading = f"Serving {plan.name}, {count}{common.at_sizes(plan)}"
    answer, facts = serving_answer(plan), common.facts(plan, plan.described)
    return Document("serve", plan.name, count, heading, answer, facts, sections, plan.warnings)


def serving_answer(plan: ServingPlan) -> Answer:
    def figure(key: str, label: str, note: str = "") -> list[Figure]:
        size = getattr(plan, key)
        return [] if size is None else [Figure(key, label, Bytes(size), note)]

    weights = Figure("weight_bytes", "weights", Bytes(plan.weight_bytes))
    if plan.peak_bytes is None:
        cache = figure("kv_bytes_per_token", "KV cache", "a token")
        return common.answer_of(plan, weights, (), cache, _capacity_text(plan))
    per_token = f"{format_size(plan.kv_bytes_per_token)} a token"
    parts = [
        weights,
        *figure(
            "kv_cache_bytes", "KV cache", f"a pool, at {per_token}" if plan.has_pool else per_token
        ),
        *figure("activation_peak_bytes", "activations"),
    ]
    decoding = "the peak of a step of one token for each sequence"
    figures = figure("decode_peak_bytes", "Decoding", decoding)
    if plan.has_pool:
        figures += figure("kv_needed_bytes", "In use", "the part of the pool for these sequences")
    stage = f", on stage {plan.stage}" if plan.settings["pp"] > 1 else ""
    where = f"in prefill{stage}, at {plan.peak_step.node if plan.peak_step else ''}"
    peak = Figure("peak_bytes", "Peak", Bytes(plan.peak_bytes), where)
    return common.answer_of(plan, peak, parts, figures, _capacity_text(plan))


def _capacity_text(plan: ServingPlan) -> str:
    if not (tokens := plan.kv_capacity_tokens):
        return ""
    if not plan.has_pool or plan.fits is None:
        return f"Beside these activations the cache has room for {tokens:,} tokens."
    times = plan.max_concurrency if "seq" in plan.dims else None
    return f"vLLM's maximum concurrency is {times:,.2f}." if times else ""


def length_text(plan: ServingPlan, tokens: int | None) -> str:
    if tokens is None:
        return "any*"
    is_past = plan.context is None or tokens > plan.context.tokens
    return f"{tokens:,}{'*' if is_past else ''}" if tokens else "-"


def past_context_text(plan: ServingPlan) -> str:
    tokens = plan.context.tokens if plan.context else 0
    return f"* past the model's own context limit of {tokens:,} tokens"


def _starred(plan: ServingPlan, table: Table) -> list[Block]:
    """The table, with a footnote if a length in it has a star."""
    cells = (cell for row in table.rows for cell in row if isinstance(cell, str))
    has_star = any(cell.endswith("*") for cell in cells)
    return [table, Lines([f"  {past_context_text(plan)}"])] if has_star else [table]


def _precisions(plan: ServingPlan) -> list[Block]:
    def count(value: int | None) -> str:
        return f"{value:,}" if value else "-"

    def cells(row: PrecisionRow) -> Sequence[Cell]:
        sizes = (row.weight_bytes, row.kv_cache_bytes, row.activation_peak_bytes, row.peak_bytes)
        return (
            *(row.weights, *map(Bytes, sizes), fit_mark(row.fits), Bytes(row.kv_bytes_per_token)),
            count(row.max_batch) if "seq" in plan.dims else "",
            length_text(plan, row.max_seq) if "batch" in plan.dims else "",
            count(row.kv_capacity_tokens) if plan.has_pool else "",
        )

    sizes = ("", "weights", "cache", "activations", "peak")
    head = (*sizes, "fits", "a token", "max batch", "max seq", "pool")
    return _starred(plan, Table(head, "<>>>><>>>>", list(map(cells, plan.precisions))))


def _frontier(plan: ServingPlan) -> list[Block]:
    weights = f"{plan.settings['weights']} weights"
    if not plan.frontier:
        others = ", ".join(row.weights for row in plan.precisions if row.max_seq != 0)
        remedy = f" For a frontier, choose other --weights: {others}." if others else ""
        return [View("", caption=f"With {weights} no sequence fits, even at batch 1.{remedy}")]
    points = plan.frontier[:: -(-len(plan.frontier) // _FRONTIER_COLUMNS)]
    rows = [["whole prompts", *(length_text(plan, point.max_seq) for point in points)]]
    if plan.frontier_chunk:
        chunked = (length_text(plan, point.max_seq_chunked) for point in points)
        rows.append([f"chunks of {plan.frontier_chunk:,}", *chunked])
    table = Table(["batch", *(f"{p.batch:,}" for p in points)], "<" + ">" * len(points), rows)
    text = ["The longest sequences that fit:", *_starred(plan, table)]
    caption = f"With {weights}: the longest that fit at each power of two. The ring is this plan."
    return [View("frontier", lambda: text, caption)]
