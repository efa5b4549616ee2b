"""A serving plan on one screen."""

from collections.abc import Sequence

from liverange.report import summary, text
from liverange.report.layouts import remedy_text
from liverange.report.verdict import ladder_rows, pool_sentence, verdict_text
from liverange.results.serving import ServingPlan
from liverange.support.units import format_size

_FRONTIER_COLUMNS = 7
SWEPT = {"sequences' cache": "kv_needed_bytes", "activations": "activation_peak_bytes"}


def serving_text(plan: ServingPlan) -> str:
    subject = f"Serving {plan.basis.name}, {plan.parameters:,} parameters"
    has_tables = plan.basis.budget is not None
    return text.sections(
        [*summary.heading(plan, subject), *text.paragraph(f"Settings: {plan.basis.described}")],
        _figures(plan),
        _verdict(plan),
        summary.sweep_table(plan, SWEPT),
        _precisions(plan),
        _frontier(plan),
        [] if has_tables else summary.at_peak(plan),
        [] if has_tables else summary.growth(plan, activations_only=False),
        text.warning_lines(plan.warnings),
        text.paragraph(remedy_text(plan.best_fit)),
    )


def _figures(plan: ServingPlan) -> list[str]:
    stage = f", on stage {plan.stage}" if plan.settings["pp"] > 1 else ""
    pool = "a pool, at " if plan.settings["utilization"] else ""
    step = plan.peak_step
    rows = [
        ("Peak", plan.peak_bytes, f"in prefill{stage}, at {step.node if step else ''}"),
        ("  weights", plan.weight_bytes, ""),
        (
            "  KV cache",
            plan.kv_cache_bytes,
            f"{pool}{format_size(plan.kv_bytes_per_token)} a token",
        ),
        ("  activations", plan.activation_peak_bytes, ""),
        ("Decoding", plan.decode_peak_bytes, "the peak of a step of one token for each sequence"),
    ]
    if plan.peak_bytes is None:
        rows[2] = ("  KV cache", plan.kv_bytes_per_token, "a token")
    cells = [(name, format_size(size), what) for name, size, what in rows if size is not None]
    return text.table([*cells, *ladder_rows(plan)], "<><")


def _verdict(plan: ServingPlan) -> list[str]:
    if pool_sentence(plan):
        times = plan.max_concurrency if "seq" in plan.dims else None
        logged = f" vLLM's maximum concurrency is {times:,.2f}." if times else ""
        return text.paragraph(f"{verdict_text(plan)}{logged} {summary.largest_text(plan)}")
    capacity = plan.kv_capacity_tokens
    room = (
        [f"Beside these activations the cache has room for {capacity:,} tokens."]
        if capacity
        else []
    )
    return [*summary.verdict(plan), *room]


def _context(plan: ServingPlan) -> int:
    return plan.basis.context.tokens if plan.basis.context else 0


def length_text(plan: ServingPlan, tokens: int | None) -> str:
    if tokens is None:
        return "any*"
    return f"{tokens:,}{'*' if tokens > _context(plan) else ''}" if tokens else "-"


def _precisions(plan: ServingPlan) -> list[str]:
    if not plan.precisions:
        return []
    head = (
        "",
        "weights",
        "cache",
        "activations",
        "total",
        "fits",
        "a token",
        "max batch",
        "max seq",
        "pool",
    )
    rows: list[Sequence[str]] = [head]
    has_pool = plan.basis.has_pool
    for row in plan.precisions:
        sizes = (row.weight_bytes, row.kv_cache_bytes, row.activation_peak_bytes, row.peak_bytes)
        rows.append(
            (
                row.weights,
                *map(format_size, sizes),
                {True: "yes", False: "no", None: "-"}[row.fits],
                format_size(row.kv_bytes_per_token),
                f"{row.max_batch:,}" if row.max_batch else "-",
                length_text(plan, row.max_seq) if "batch" in plan.dims else "-",
                f"{row.kv_capacity_tokens:,}" if has_pool and row.kv_capacity_tokens else "-",
            )
        )
    # Without batch and seq, many columns have nothing to say.
    kept = [i for i in range(len(head)) if any(row[i] != "-" for row in rows[1:])]
    alignment = "".join("<" if head[i] in ("", "fits") else ">" for i in kept)
    return text.table([[row[i] for i in kept] for row in rows], alignment)


def _frontier(plan: ServingPlan) -> list[str]:
    points = plan.frontier
    points = points[:: -(-len(points) // _FRONTIER_COLUMNS) or 1]
    rows = [
        ["batch", *(f"{point.batch:,}" for point in points)],
        ["whole prompts", *(length_text(plan, point.max_seq) for point in points)],
    ]
    if plan.frontier_chunk:
        chunked = (length_text(plan, point.max_seq_chunked) for point in points)
        rows.append([f"chunks of {plan.frontier_chunk:,}", *chunked])
    lines = (
        ["The longest sequences that fit:", *text.table(rows, "<" + ">" * len(points))]
        if points
        else []
    )
    if any("*" in line for line in (*lines, *_precisions(plan))):
        lines.append(f"  * past the model's own context limit of {_context(plan):,} tokens")
    return lines
