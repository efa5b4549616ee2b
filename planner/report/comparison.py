"""The report of `compare`: the orders side by side, and on a page the best of them in full."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

from liverange.analysis.binding import dim_flags
from liverange.frameworks.launch.snippet import Snippet
from liverange.jobs.runtime import runtime_of
from liverange.report import plan as common
from liverange.report.document import (
    Answer,
    Block,
    Bytes,
    Cell,
    Code,
    Document,
    Figure,
    Lines,
    Section,
    Table,
    View,
    fit_mark,
)
from liverange.report.growth import growth
from liverange.report.verdict import process_figures, qualified
from liverange.report.words import plural, shortened
from liverange.results.comparison import Comparison
from liverange.results.plan import Plan
from liverange.results.plan_parts import StepRow
from liverange.support.units import format_size

_FOLLOW_THE_FILE = Snippet(
    "To make ONNX Runtime follow its order, set both of these SessionOptions",
    "options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED\n"
    "options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL",
)
_PROVISOS = {
    "exact": "",
    "upper_bound": " This holds with the sizes that data decides at their bounds.",
    "lower_bound": " Some sizes are not known, and with them another order may be better.",
}


def comparison_report(comparison: Comparison) -> Document:
    base, shown = comparison.base, comparison.best or comparison.base
    orders = partial(_orders if comparison.best else _formulas, comparison)
    sections = [
        Section("Orders", [View("orders", orders)], place="opening"),
        *(_contractions(base, einsum) for einsum in comparison.contractions),
        Section("Saved", _saved(comparison)),
        common.timeline_section(title=f"Memory in the {shown.order} order"),
        common.treemap_section(),
        common.tensors_section(),
    ]
    steps = plural(len(base.usage.lifetimes.steps), "step")
    heading = f"{base.name}, {steps}{common.at_sizes(base)}"
    answer, facts = comparison_answer(comparison), common.facts(base, with_order=False)
    return Document(
        "compare", base.name, steps, heading, answer, facts, sections, comparison.warnings
    )


def comparison_answer(comparison: Comparison) -> Answer:
    plan, bound = comparison.best or comparison.base, Bytes(comparison.peak_lower_bound_bytes)
    figures = [
        Figure("activation_peak_bytes", "Activations", qualified(plan, plan.activation_peak_bytes)),
        Figure("peak_lower_bound_bytes", "Lower bound", bound, "no order has a lower peak"),
    ]
    peak = Figure("peak_bytes", "Peak", qualified(plan, plan.peak_bytes))
    return common.answer_of(plan, peak, (), figures, _conclusion_text(comparison), text=())


def order_table(comparison: Comparison) -> list[Sequence[object]]:
    columns = ("name", "peak_bytes", "activation_peak_bytes", "saving_bytes")
    rows = (
        [*map(row.get, columns), *map((row["peak_step"] or {}).get, ("node", "op"))]
        for row in comparison.schedules
    )
    return [[*columns, "peak_node", "peak_op"], *rows]


def required_of(plan: Plan) -> int | None:
    """For a table of orders. It is left out where it is the peak."""
    return plan.required_bytes if process_figures(plan) else None


def _orders(comparison: Comparison) -> list[Block]:
    base = comparison.base
    rows: list[Sequence[Cell]] = [
        (
            shortened(name, 16),
            *(qualified(plan, size) for size in (plan.peak_bytes, plan.activation_peak_bytes)),
            "" if plan is base else _saving(base, plan),
            qualified(plan, required_of(plan)),
            fit_mark(plan.fits),
            Code(_node(plan.peak_step)),
        )
        for name, plan in comparison.plans.items()
    ]
    bounds = (comparison.peak_lower_bound_bytes, comparison.lower_bound_bytes)
    rows.append(("lower bound", *map(Bytes, bounds), "", "", "", ""))
    head = ("order", "peak", "activations", "saving", "required", "fits", "peak at")
    return [Table(head, "<>>>><<", rows)]


def _saving(base: Plan, plan: Plan) -> str:
    """As a share of what order can change, or in bytes where that share would round to nothing."""
    saved = (base.peak_bytes or 0) - (plan.peak_bytes or 0)
    movable = (base.peak_bytes or 0) - (base.resident_bytes or 0)
    if not saved:
        return "none"
    return f"{saved / movable:.1%}" if 0 < movable <= 1000 * abs(saved) else format_size(saved)


def _node(step: StepRow | None) -> str:
    return f"{step.op} {step.node}" if step else "-"


def _conclusion_text(comparison: Comparison) -> str:
    if (best := comparison.best) is None:
        return ""
    saved = (comparison.base.peak_bytes or 0) - (best.peak_bytes or 0)
    gap = (best.peak_bytes or 0) - (comparison.peak_lower_bound_bytes or 0)
    given = f"the {comparison.baseline} order"
    found = f"The best order saves {format_size(saved)} on {given}"
    if not gap:
        line = f"{found}, and" if saved else f"Order cannot help: {given}"
        line += " is proven optimal." if comparison.optimal else " meets the lower bound."
        if step := comparison.floor_step:
            line += f" The lower bound is set by {shortened(_node(step), 80)}."
    else:
        line = (
            f"{found if saved else f'No order was found that beats {given}'}. It is not proven "
            f"optimal: another could save up to {format_size(gap)} more. "
            "A longer --time-limit may tell."
        )
    return line + _PROVISOS[comparison.accuracy]


def _formulas(comparison: Comparison) -> list[Block]:
    lead = (
        "Which order is best depends on the dimensions. --json has a formula for each fixed "
        f"order, and this is the {comparison.baseline} order's."
    )
    return [lead, *(growth(comparison.base) or [f"Add {dim_flags(comparison.unbound_dims)}"])]


def _contractions(base: Plan, einsum: Mapping[str, Any]) -> Section:
    rows = [
        (
            order["name"],
            qualified(base, order["peak_bytes"]),
            Bytes(size) if (size := order["largest_intermediate_bytes"]) else "none",
            f"{Decimal(order['flops']):.3g}",
            fit_mark(order.get("fits")),
            Code(order["grouping"]),
        )
        for order in einsum["orders"]
    ]
    head = ("contraction", "peak", "intermediate", "FLOPs", "fits", "grouping")
    title = f"Einsum {shortened(einsum['node'], 60)}, within the {base.order} order"
    table = Table(head, "<>>>><", rows)
    return Section(title, [table], has_text_title=True, is_for_planned_dims=True)


def _saved(comparison: Comparison) -> list[Block]:
    paths = comparison.saved_paths
    if not paths:
        return []
    if steered := comparison.steered:
        before = format_size(comparison.plans["onnxruntime"].required_bytes or 0)
        figures = (
            "A default ONNX Runtime session runs that file at a peak of "
            f"{format_size(steered.peak_bytes or 0)}, and requires "
            f"{format_size(steered.required_bytes or 0)}. The original requires {before}."
        )
        return [Lines([f"Saved to {paths[-1]}."]), figures]
    follows_file = runtime_of(comparison.base.target_rules).model_suffix
    return [Lines([f"Saved to {paths[-1]}."]), "" if follows_file else _FOLLOW_THE_FILE]
